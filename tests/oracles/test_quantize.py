"""Encoders, mixes and budgets against stock llama-quantize."""

import re

import gguf
import numpy as np
import pytest
from conftest import LLAMA, ROOT, Reader

NATIVE = ["Q4_0", "Q4_1", "Q5_0", "Q5_1", "Q8_0", "Q2_K", "Q3_K", "Q4_K", "Q5_K", "Q6_K", "IQ4_NL", "IQ4_XS"]
MIXES = """Q8_0 Q6_K Q5_K_M Q5_K_S Q5_1 Q5_0 Q4_K_M Q4_K_S Q4_1 Q4_0 IQ4_NL IQ4_XS Q3_K_M Q3_K_S Q3_K_L Q2_K Q2_K_S
    IQ3_S IQ3_M IQ3_XS IQ3_XXS IQ2_M IQ2_XS IQ2_S IQ2_XXS IQ1_M IQ1_S F16"""
STOCK = {"LLAMA_QUANTIZE": str(LLAMA / "llama-quantize")}
TEXT = ROOT / "src/eval/sample.txt"


def tensors(path):
    return {tensor.name: tensor for tensor in Reader(path).tensors}


def values(tensor):
    return gguf.quants.dequantize(tensor.data, tensor.tensor_type).astype(np.float32)


def finish(writer):
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


@pytest.fixture(scope="module")
def short(repo):
    """Two layers of GPT-2, whose rows divide by 256, with a real imatrix in both forms."""
    recipe = "merge_method: passthrough\nslices: [{sources: [{model: gpt2, layer_range: [0, 2]}]}]"
    (repo / "short.yml").write_text(recipe)
    repo.scruple("merge short.yml -o short")
    repo.scruple("convert short -o short.gguf")
    repo.llama("imatrix", f"-m short.gguf -f {TEXT} --chunks 2 -o short.imatrix.gguf")
    repo.llama("imatrix", "-m short.gguf --in-file short.imatrix.gguf --output-format dat -o short.imatrix.dat")
    entries = tensors(repo / "short.imatrix.gguf")
    sums = {name.removesuffix(".in_sum2"): entry.data for name, entry in entries.items() if name.endswith("in_sum2")}
    weights = {name: values(tensor) for name, tensor in tensors(repo / "short.gguf").items() if name in sums}
    # The same matrices with no vocabulary, which the Python reader takes seconds over.
    bare = gguf.GGUFWriter(repo / "bare.gguf", "gpt2")
    for key, count in {"block_count": 2, "context_length": 64, "embedding_length": 768}.items():
        bare.add_uint32(f"gpt2.{key}", count)
    bare.add_layer_norm_eps(1e-5)
    for name, matrix in weights.items():
        bare.add_tensor(name, matrix)
    finish(bare)
    return weights, sums


def error_weights(kind, weights, importance):
    """What ggml's encoder for this type minimises."""
    runs = weights.reshape(-1, 32)
    if importance is None:
        spread = np.sqrt(np.square(runs).mean(axis=1, keepdims=True)) + np.abs(runs)
        plain = {"Q2_K": np.abs(weights), "Q4_K": spread, "Q5_K": spread}
        return plain.get(kind, np.square(weights)).reshape(weights.shape)
    block = {"IQ4_NL": 32}.get(kind, weights.shape[-1] if kind[-1] in "01" else 256)
    squares = np.square(weights).reshape(-1, block)
    variance = (1 if kind[-1] in "01" or kind == "Q2_K" else 2) * squares.mean(axis=1, keepdims=True)
    return importance * (1 if kind == "Q6_K" else np.sqrt(variance + squares).reshape(weights.shape))


@pytest.mark.parametrize("is_weighted", [False, True])
@pytest.mark.parametrize("kind", NATIVE)
def test_no_tensor_has_more_weighted_error_than_stock(repo, short, kind, is_weighted):
    (weights, importance), options = short, "--imatrix short.imatrix.gguf" * is_weighted
    options += f" --tensor-type blk={kind}"
    repo.llama("quantize", f"{options} bare.gguf theirs.gguf Q8_0")
    repo.scruple(f"quantize bare.gguf {options} --type Q8_0 -o ours.gguf --no-verify")
    ours, theirs = tensors(repo / "ours.gguf"), tensors(repo / "theirs.gguf")
    ratios = []
    for name, source in weights.items():
        assert ours[name].tensor_type == theirs[name].tensor_type == gguf.GGMLQuantizationType[kind]
        costs = error_weights(kind, source, importance[name] if is_weighted else None)
        misses = [np.square(values(build[name]) - source) for build in (ours, theirs)]
        own, stock = (np.sum(costs * miss, dtype=np.float64) for miss in misses)
        ratios.append(own / stock)
    print(f"{kind}, imatrix {is_weighted}: {min(ratios):.3f} to {max(ratios):.3f} of the stock error")
    assert max(ratios) <= 1


def test_both_forms_of_an_imatrix_give_the_same_error(repo, short):
    builds = []
    for form in ("gguf", "dat"):
        repo.scruple(f"quantize bare.gguf --imatrix short.imatrix.{form} --type Q4_K_M -o ours.gguf --no-verify")
        builds.append(values(tensors(repo / "ours.gguf")["blk.1.ffn_up.weight"]))
    assert np.mean(builds[0] != builds[1]) < 0.01


def write_shell(path, architecture, layers, width, key_heads, experts, is_tied):
    """A model with real names and keys and tiny tensors, and an imatrix for it."""
    model, imatrix = gguf.GGUFWriter(path, architecture), gguf.GGUFWriter(f"{path}.imatrix", "imatrix")
    counts = {"block_count": layers, "context_length": 64, "embedding_length": width, "feed_forward_length": width}
    counts |= {"attention.head_count": 8, "attention.head_count_kv": key_heads, "vocab_size": 2}
    counts |= {"expert_count": experts, "expert_used_count": 2} if experts else {}
    for key, count in counts.items():
        model.add_uint32(f"{architecture}.{key}", count)
    model.add_layer_norm_rms_eps(1e-5)
    model.add_layer_norm_eps(1e-5)
    imatrix.add_array("imatrix.datasets", ["none"])
    imatrix.add_uint32("imatrix.chunk_count", 1)
    imatrix.add_uint32("imatrix.chunk_size", 1)
    kinds = ["attn_q", "attn_k", "attn_v", "attn_output", *(["ffn_gate_inp"] if experts else [])]
    kinds += [f"ffn_{part}{'_exps' * bool(experts)}" for part in ("gate", "up", "down")]
    ends = ["token_embd"] + ["output"] * (not is_tied)
    for name in ends + [f"blk.{layer}.{kind}" for layer in range(layers) for kind in kinds]:
        stack = experts if name.endswith("_exps") else 1
        model.add_tensor(f"{name}.weight", np.ones((stack, 2, width), np.float32).squeeze())
        imatrix.add_tensor(f"{name}.weight.in_sum2", np.ones((stack, width), np.float32))
        imatrix.add_tensor(f"{name}.weight.counts", np.ones((stack, 1), np.float32))
    finish(model)
    finish(imatrix)


@pytest.mark.parametrize(
    "shape",
    [
        ("llama", 32, 256, 8, 0, False),
        ("llama", 80, 256, 2, 0, False),
        ("llama", 19, 256, 2, 8, False),
        ("llama", 17, 256, 8, 4, True),
        ("llama", 30, 96, 4, 0, True),
        ("falcon", 32, 256, 1, 0, False),
    ],
)
def test_mixes_give_each_tensor_the_stock_type(repo, tmp_path, shape):
    path = tmp_path / "shell.gguf"
    write_shell(path, *shape)
    for mix in MIXES.split():
        can_go_without = not re.match("IQ[12]|IQ3_X|Q2_K_S", mix)
        for options in [f"--imatrix {path}.imatrix"] + [""] * can_go_without:
            log = repo.llama("quantize", f"--dry-run {options} {path} {mix}")
            rows = re.findall(r"\] (\S+) +- \[.*?type = +(\w+), size = .*?(?:\((\w+)\))?$", log, re.MULTILINE)
            planned = repo.scruple(f"quantize {path} {options} --type {mix} --dry-run", **STOCK)["tensors"]
            stock = {name: (written or source).upper() for name, source, written in rows}
            assert {tensor["name"]: tensor["type"] for tensor in planned} == stock, (mix, options)


def test_codebook_types_are_the_stock_bytes(repo, short):
    options = "--imatrix short.imatrix.gguf --tensor-type 0.attn_output=iq2_xxs --tensor-type 1.attn_output=iq3_s"
    repo.llama("quantize", f"{options} short.gguf theirs.gguf Q8_0")
    programs = STOCK | {"LLAMA_PPL": str(LLAMA / "llama-perplexity")}
    made = repo.scruple(f"quantize short {options} --type Q8_0 -o ours.gguf", **programs)
    assert made["verification"]["outcome"] == "PASS"
    ours, theirs = tensors(repo / "ours.gguf"), tensors(repo / "theirs.gguf")
    assert all(np.array_equal(ours[name].data, theirs[name].data) for name in ours if "attn_output" in name)


def test_split_files_give_the_same_build(repo, short):
    (repo / "parts").mkdir()
    repo.llama("gguf-split", "--split-max-tensors 7 short.gguf parts/short")
    ids = [repo.scruple(f"quantize {source} --type Q5_K_M -o ours.gguf")["id"] for source in ("short.gguf", "parts")]
    assert ids[0] == ids[1]


def test_a_build_to_a_budget_fills_it_and_runs_in_llama_cpp(repo):
    repo.scruple("convert base -o base.gguf")
    repo.llama("imatrix", f"-m base.gguf -f {TEXT} --chunks 1 -c 256 -o base.imatrix.gguf")
    options = "base --imatrix base.imatrix.gguf --allocator queue --size 110"
    predicted = repo.scruple(f"quantize {options} --dry-run")["size"]
    repo.scruple(f"quantize {options} -o budget.gguf")
    assert 0.995 * (110 << 20) <= (repo / "budget.gguf").stat().st_size == predicted <= 110 << 20
    log = repo.llama("perplexity", f"-m budget.gguf -f {TEXT} --chunks 1")
    own = repo.scruple("eval budget.gguf --battery text --chunks 1")
    assert own["kld"] < 0.05 and own["ppl"] == pytest.approx(float(re.findall(r"PPL = ([\d.]+)", log)[-1]), rel=0.02)
