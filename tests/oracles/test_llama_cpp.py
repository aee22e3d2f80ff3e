"""Conversion, quantization and text scores against stock llama.cpp."""

import json
import re
import shutil

import forward
import numpy as np
import pytest
import sentencepiece
import torch
from conftest import LLAMA, ROOT, Reader
from tokenizers import Tokenizer
from transformers import AutoModelForCausalLM

AWKWARD = "In 1984,  12345 people   said:\n\n\t'it's naïve' 模型合并 🙂 <|im_start|>user"
STACKED = {
    "blk.0.attn_qkv_gate.weight": ("attn_qkv", "attn_gate"),
    "blk.0.ssm_beta_alpha.weight": ("ssm_beta", "ssm_alpha"),
}


def tensors(path):
    return {tensor.name: (tensor.tensor_type, tensor.data.tobytes()) for tensor in Reader(path).tensors}


def assert_same_keys(own, stock, *prefixes):
    own, stock = (Reader(path).fields for path in (own, stock))
    # llama.cpp's default for byte-level BPE is already to add no space.
    for key in {key for key in stock if key.startswith(prefixes)} - {"tokenizer.ggml.add_space_prefix"}:
        assert (own[key].types, own[key].contents()) == (stock[key].types, stock[key].contents()), key


@pytest.fixture(scope="module")
def builds(repo):
    repo.scruple("convert chat -o bf16.gguf")
    repo.scruple("convert chat --type f32 -o f32.gguf")
    for dtype in ("Q8_0", "Q4_0"):
        repo.scruple(f"quantize chat --type {dtype} -o {dtype}.gguf")


def test_conversion_gives_the_stock_tensors_and_keys(repo, builds):
    repo.convert_with_llama(("chat", "stock.gguf", "bf16"))
    assert tensors(repo / "bf16.gguf") == tensors(repo / "stock.gguf")
    assert_same_keys(repo / "bf16.gguf", repo / "stock.gguf", "llama.", "tokenizer.")


def test_llama_tokenize_agrees_with_the_checkpoint(repo, builds):
    (repo / "awkward.txt").write_text(AWKWARD)
    output = repo.llama("tokenize", "-m Q4_0.gguf -f awkward.txt --ids --log-disable")
    expected = Tokenizer.from_file(str(repo / "chat/tokenizer.json")).encode(AWKWARD).ids
    assert json.loads(output.splitlines()[0]) == expected


@pytest.mark.parametrize("dtype", ["Q8_0", "Q4_0"])
def test_quantization_gives_the_stock_bytes(repo, builds, dtype):
    repo.llama("quantize", f"bf16.gguf stock-{dtype}.gguf {dtype}")
    assert tensors(repo / f"{dtype}.gguf") == tensors(repo / f"stock-{dtype}.gguf")


def figure(output, label):
    return float(re.search(rf"{label}\s*[:=]\s*([\d.]+)", output)[1])


# This build multiplies batches in f32, so with an f32 cache it rounds nothing that scruple does not.
EXACT = "-f text --chunks 2 -ctk f32 -ctv f32 -fa off"


def test_ppl_and_kld_match_llama_perplexity(repo, builds):
    expected = figure(repo.llama("perplexity", f"-m f32.gguf {EXACT} --kl-divergence-base logits"), "PPL")
    for build in ("chat", "f32.gguf"):
        assert repo.scruple(f"eval {build} --battery text --chunks 2")["ppl"] == pytest.approx(expected, abs=2e-4)

    for build in ("Q8_0.gguf", "Q4_0.gguf"):
        own = repo.scruple(f"eval {build} --battery text --chunks 2")
        output = repo.llama("perplexity", f"-m {build} {EXACT} --kl-divergence-base logits --kl-divergence")
        stock = figure(output, r"Mean PPL\(Q\)"), figure(output, r"Mean\s+KLD")
        print(f"{build}: llama-perplexity {stock}, scruple {own['ppl'], own['kld']}")
        # It keeps the reference's logits in 16 bits, and prints six decimals.
        assert own["ppl"] == pytest.approx(stock[0], abs=1e-4) and own["kld"] == pytest.approx(stock[1], abs=5e-6)


def test_stock_builds_verify_in_scruple_or_else_in_llama_cpp(repo, tmp_path):
    # The converter cannot read the attention masks in the published file.
    AutoModelForCausalLM.from_pretrained(repo / "gpt2").save_pretrained(tmp_path)
    shutil.copy(repo / "gpt2/tokenizer.json", tmp_path)
    repo.convert_with_llama((tmp_path, "gpt2.gguf", "f16"))
    for dtype in ("Q4_K_M", "TQ2_0"):
        repo.llama("quantize", f"gpt2.gguf gpt2-{dtype}.gguf {dtype}")
    repo.scruple("add gpt2-Q4_K_M.gguf --parent gpt2")
    repo.scruple("verify gpt2-Q4_K_M.gguf")
    assert 0.001 < repo.scruple("eval gpt2-Q4_K_M.gguf --battery text --chunks 1")["kld"] < 0.3
    assert repo.scruple("verify gpt2-TQ2_0.gguf", codes=(3,))["checks"][5]["outcome"] == "SKIPPED"
    assert (
        "llama.cpp"
        in repo.scruple("verify gpt2-TQ2_0.gguf", LLAMA_PPL=str(LLAMA / "llama-perplexity"))["checks"][5]["detail"]
    )


def with_sentencepiece(folder):
    with (folder / "tokenizer.model").open("wb") as file:
        sentencepiece.SentencePieceTrainer.train(
            input=str(ROOT / "src/eval/sample.txt"),
            model_writer=file,
            model_type="bpe",
            vocab_size=600,
            byte_fallback=True,
            # Gemma's own tokenizer adds none, and the converter assumes as much.
            add_dummy_prefix=not folder.name.startswith("gemma"),
            normalization_rule_name="identity",
            remove_extra_whitespaces=False,
            minloglevel=2,
        )


def with_bpe(repo, folder):
    for name in ("tokenizer.json", "tokenizer_config.json"):
        shutil.copy(repo / "base" / name, folder)


def test_every_architecture_runs_from_a_stock_gguf(repo, tmp_path):
    # GGUF cannot state Gemma's attention scale or its order of layers, nor any window for Llama and Qwen2.
    plain = {
        "gemma2": {"query_pre_attn_scalar": 8},
        # llama.cpp needs one full layer, which is the sixth.
        "gemma3": {"layer_types": None, "num_hidden_layers": 6},
        "mistral": {"sliding_window": None},
        "gpt2": {"n_ctx": 128},
    }
    # The converter drops Granite's head size, and llama.cpp takes Qwen2's heads to span the width.
    plain |= {"qwen2": {"use_sliding_window": False, "head_dim": 4}, "granite": {"head_dim": 4}}
    (tmp_path / "cases").mkdir()
    for name, (model_type, changes) in forward.CASES.items():
        uses_pieces = name.startswith(("gemma", "mistral", "qwen")) and "3.5" not in name
        model = forward.build(model_type, changes | plain.get(name, {}), 600 if uses_pieces else 49152)
        model.save_pretrained(tmp_path / name)
        with_sentencepiece(tmp_path / name) if uses_pieces else with_bpe(repo, tmp_path / name)
        own_path = tmp_path / "cases" / f"own-{name}"
        repo.scruple(f"convert {tmp_path / name} -o tiny.gguf")
        shutil.copy(repo / "tiny.gguf", own_path)
        forward.write_logits(model, torch.randint(3, 600, (70,)), own_path.with_name(f"own-{name}.safetensors"))

    # transformers gives this one Qwen's pre-tokenizer, which the converter knows only with Qwen's vocabulary.
    names = [name for name in forward.CASES if name != "qwen3.5-vision"]
    repo.convert_with_llama(
        *((tmp_path / name, tmp_path / "cases" / name, "f32", *["--no-mtp"] * (name == "qwen3.5")) for name in names)
    )
    for name in names:
        own_path, stock_path = tmp_path / "cases" / f"own-{name}", tmp_path / "cases" / name
        shutil.copy(f"{own_path}.safetensors", f"{stock_path}.safetensors")
        assert repo.scruple(f"verify {stock_path}")["outcome"] == "PASS"
        # Our build must give the same logits as the stock one, in llama.cpp and in scruple.
        own, stock = tensors(own_path), tensors(stock_path)
        # These come from transcendental functions, whose last bit differs between libraries.
        for computed in [name for name in stock if name.endswith(("rope_freqs.weight", "ssm_a"))]:
            ours, theirs = (np.frombuffer(found.pop(computed)[1], np.float32) for found in (own, stock))
            assert ours == pytest.approx(theirs, rel=1e-6)
        # The converter is newer than the programs, and stacks matrices that they need apart.
        for merged, parts in STACKED.items():
            if merged in stock:
                own[merged] = (stock[merged][0], b"".join(own.pop(f"blk.0.{part}.weight")[1] for part in parts))
        assert own == stock, name
        if name.startswith("qwen3.5"):
            expected = figure(repo.llama("perplexity", f"-m {own_path} -c 128 {EXACT}"), "PPL")
            found = repo.scruple(f"eval {stock_path} --battery text --context 128 --chunks 2 --no-kld")
            assert found["ppl"] == pytest.approx(expected, rel=1e-4)
            continue
        figures = [
            figure(repo.llama("perplexity", f"-m {build} -c 128 {EXACT} --chunks 2"), "PPL")
            for build in (own_path, stock_path)
        ]
        assert figures[0] == pytest.approx(figures[1], rel=1e-5), name
        (repo / "awkward.txt").write_text(AWKWARD)
        tokens = [
            repo.llama("tokenize", f"-m {build} -f awkward.txt --ids --log-disable").splitlines()[0]
            for build in (own_path, stock_path)
        ]
        assert tokens[0] == tokens[1], name
        if forward.CASES[name][0] in ("llama", "mistral"):
            assert_same_keys(own_path, stock_path, "tokenizer.")
    repo.check_forward(tmp_path / "cases")

    # Equal perplexity needs equal tokens, so this checks the SentencePiece vocabulary and BOS too.
    expected = figure(repo.llama("perplexity", f"-m {tmp_path}/cases/mistral -c 128 {EXACT} --chunks 20"), "PPL")
    found = repo.scruple(f"eval {tmp_path}/cases/mistral --battery text --context 128 --chunks 20")["ppl"]
    assert found == pytest.approx(expected, rel=1e-5)
