"""Merges against mergekit's own, run in float32 on real weights."""

import contextlib
import json
import shutil

import merges
import pytest
import torch
import yaml
from mergekit.config import MergeConfiguration
from mergekit.merge import MergeOptions, run_merge
from peft import LoraConfig, get_peft_model
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM, AutoTokenizer

GRADIENT = [{"filter": "self_attn", "value": [0, 0.4, 1]}, {"filter": "mlp", "value": [1, 0.2]}, {"value": 0.5}]
RANDOM = ("dare", "della")
SELECTING = ("ties", "breadcrumbs", "sce")


def weights(folder):
    return {name: tensor for file in folder.glob("*.safetensors") for name, tensor in load_file(file).items()}


def ours(repo, recipe, options="", codes=(0,)):
    (repo / "recipe.yml").write_text(yaml.safe_dump(recipe))
    repo.scruple(f"merge recipe.yml -o ours {options}", codes=codes)
    return weights(repo / "ours")


def theirs(repo, recipe):
    shutil.rmtree(repo / "theirs", ignore_errors=True)
    config = MergeConfiguration.model_validate(recipe | {"dtype": "float32", "out_dtype": "float32"})
    with contextlib.chdir(repo.root):
        run_merge(config, "theirs", MergeOptions(write_model_card=False, quiet=True, random_seed=1))
    return weights(repo / "theirs")


def outside(found, reference):
    """Where a value is off by 1e-5 of the largest, and for bf16 also by one unit in the last place."""
    allowed = 1e-5 * reference.abs().max()
    if found.dtype == torch.bfloat16:
        allowed = torch.maximum(allowed, torch.exp2(reference.abs().log2().floor() - 7))
    return ~((found.float() - reference).abs() <= allowed)


def assert_matches(found, reference, share=0):
    assert found.keys() == reference.keys()
    misses = {name: int(outside(found[name], reference[name]).sum()) for name in reference}
    allowed = share * sum(tensor.numel() for tensor in reference.values())
    assert sum(misses.values()) <= allowed, {name: count for name, count in misses.items() if count}


def listed(**inputs):
    return [{"model": name, "parameters": own} for name, own in inputs.items()]


@pytest.mark.parametrize(
    "recipe",
    [
        {
            "merge_method": "slerp",
            "base_model": "base",
            "models": listed(base={}, chat={}),
            "parameters": {"t": GRADIENT},
        },
        {"merge_method": "linear", "models": listed(base={"weight": 0.3}, chat={"weight": GRADIENT})},
        {"merge_method": "task_arithmetic", "base_model": "base", "models": listed(chat={"weight": GRADIENT})},
    ],
    ids=lambda recipe: recipe["merge_method"],
)
def test_whole_models_match_pass_validation_and_load(repo, recipe):
    reference = theirs(repo, recipe)
    for dtype in ("float32", "bfloat16"):
        assert_matches(ours(repo, recipe | {"dtype": dtype}), reference)
    model, report = AutoModelForCausalLM.from_pretrained(repo / "ours", output_loading_info=True)
    assert not any(report.values()) and model.dtype == torch.bfloat16


def derive(repo, name, source, change, **settings):
    """The first three layers and 4,096 tokens of a real model, changed."""
    (repo / name).mkdir()
    kept = {
        key: value
        for key, value in weights(repo / source).items()
        if int((key + ".0").split(".")[2].replace("weight", "0")) < 3
    }
    save_file(
        {key: change(value[:4096]) for key, value in kept.items()}, repo / name / "model.safetensors", {"format": "pt"}
    )
    config = json.loads((repo / source / "config.json").read_text()) | {"num_hidden_layers": 3, "vocab_size": 4096}
    (repo / name / "config.json").write_text(json.dumps(config | settings))


@pytest.fixture(scope="module")
def cuts(repo):
    """Real weights with a little f32 noise, so that almost no two magnitudes are equal."""
    torch.manual_seed(0)
    derive(repo, "cut-base", "base", lambda weight: weight.float())
    for name, spread in (("a", 0.002), ("b", 0.01), ("c", 0.02)):
        derive(
            repo,
            f"cut-{name}",
            "chat",
            lambda weight, spread=spread: weight.float() + spread * torch.randn(weight.shape),
        )

    def rename(value, key=None):
        if isinstance(value, dict):
            return {inner: rename(item, inner) for inner, item in value.items()}
        if isinstance(value, list):
            return [rename(item) for item in value]
        return f"cut-{value}" if key in ("model", "base_model") else value

    return rename


@pytest.mark.parametrize("name", [name for name in merges.recipes() if not name.startswith((*RANDOM, "arcee"))])
def test_every_deterministic_method(repo, cuts, name):
    recipe = cuts(merges.recipes()[name])
    share = 1e-5 if name.startswith(SELECTING) else 0
    assert_matches(ours(repo, recipe, "--no-verify"), theirs(repo, recipe), share)


def test_arcee_fusion_replaces_the_same_share(repo, cuts):
    recipe, base = cuts(merges.recipes()["arcee_fusion"]), weights(repo / "cut-base")
    found, reference, other = ours(repo, recipe, "--no-verify"), theirs(repo, recipe), weights(repo / "cut-a")
    for name, weight in base.items():
        taken, expected = found[name] != weight, reference[name] != weight
        assert not outside(found[name], torch.where(taken, other[name], weight)).any()
        assert abs(taken.float().mean() - expected.float().mean()) < 0.01
        # Below a million elements mergekit's quartiles are exact too, up to its f32 divergences.
        assert weight.numel() > 1e6 or (taken != expected).float().mean() < 0.002


def test_ties_on_bf16_differs_only_where_magnitudes_equal_the_cut(repo):
    derive(repo, "coarse-base", "base", torch.clone)
    derive(repo, "coarse-chat", "chat", torch.clone)
    recipe = {"merge_method": "ties", "base_model": "coarse-base", "dtype": "float32"}
    recipe["models"] = [{"model": "coarse-chat", "parameters": {"weight": 1, "density": 0.3}}]
    found, reference, tuned = ours(repo, recipe, "--no-verify"), theirs(repo, recipe), weights(repo / "coarse-chat")
    for name, base in weights(repo / "coarse-base").items():
        size = (tuned[name].float() - base.float()).abs()
        cut = size.flatten().topk(int(0.3 * size.numel())).values[-1]
        assert not (outside(found[name], reference[name]) & (size != cut)).any()
        assert (found[name] != base).sum() == (reference[name] != base).sum()


@pytest.mark.parametrize("method", ["dare_linear", "dare_ties", "della_linear", "della"])
def test_random_methods_match_in_distribution(repo, cuts, method):
    recipe, base = cuts(merges.recipes()[method]), weights(repo / "cut-base")
    found, reference = ours(repo, recipe, "--no-verify"), theirs(repo, recipe)
    for name in (name for name, weight in base.items() if weight.numel() > 500_000):
        a, b = found[name] - base[name], reference[name] - base[name]
        assert abs((a == 0).float().mean() - (b == 0).float().mean()) < 0.003
        assert (a.abs().mean() / b.abs().mean(), a.std() / b.std()) == pytest.approx((1, 1), rel=0.02)


def test_a_tokenizer_union_has_the_same_row_for_each_token(repo):
    for name, source, tokens in (("more-a", "base", ["<a>", "<both>"]), ("more-b", "chat", ["<both>", "<b1>", "<b2>"])):
        model = AutoModelForCausalLM.from_pretrained(repo / source, num_hidden_layers=1)
        tokenizer = AutoTokenizer.from_pretrained(repo / source)
        tokenizer.add_tokens(tokens)
        model.resize_token_embeddings(len(tokenizer), mean_resizing=False)
        model.save_pretrained(repo / name)
        tokenizer.save_pretrained(repo / name)
    rules = {
        "<both>": {"source": "more-b", "force": True},
        "<new>": {"source": {"kind": "model_token", "model": "more-a", "token": "the"}},
    }
    recipe = {"merge_method": "linear", "base_model": "more-a", "dtype": "float32", "chat_template": "auto"}
    recipe |= {"models": listed(**{"more-a": {"weight": 0.3}, "more-b": {"weight": 0.7}})}
    recipe |= {"tokenizer": {"source": "union", "tokens": rules, "pad_to_multiple_of": 64}}
    tables = [merged["model.embed_tokens.weight"] for merged in (ours(repo, recipe), theirs(repo, recipe))]
    own, other = (AutoTokenizer.from_pretrained(repo / folder) for folder in ("ours", "theirs"))
    ids = torch.tensor([[own_id, other.convert_tokens_to_ids(token)] for token, own_id in own.get_vocab().items()])
    assert tables[0].shape == tables[1].shape and len(own) == 49152 + 5
    assert not outside(tables[0][ids[:, 0]], tables[1][ids[:, 1]]).any()
    assert not outside(tables[0][len(own) :], tables[1][len(own) :]).any()
    assert own.tokenize("x<b2>") == ["x", "<b2>"] and own.chat_template == other.chat_template
    AutoModelForCausalLM.from_pretrained(repo / "ours")


@pytest.mark.parametrize(
    ("template", "expected"),
    [
        ("chatml", "<|im_start|>system\nS<|im_end|>\n<|im_start|>user\nU<|im_end|>\n<|im_start|>assistant\n"),
        ("alpaca", "S\n\n### Instruction:\nU\n\n### Response:\n"),
        ("exaone", "[|system|]S[|endofturn|]\n[|user|]U\n[|assistant|]"),
        ("mistral", "<|endoftext|> [INST] S\n\nU [/INST]"),
        (
            "llama3",
            "<|endoftext|><|start_header_id|>system<|end_header_id|>\n\nS<|eot_id|><|start_header_id|>user"
            "<|end_header_id|>\n\nU<|eot_id|><|start_header_id|>assistant<|end_header_id|>\n\n",
        ),
    ],
    ids=lambda value: value[:7],
)
def test_named_chat_templates_render_in_transformers(repo, template, expected):
    ours(repo, {"merge_method": "passthrough", "models": listed(base={}), "chat_template": template}, "--no-verify")
    turns = [{"role": "system", "content": "S"}, {"role": "user", "content": "U"}]
    tokenizer = AutoTokenizer.from_pretrained(repo / "ours")
    assert tokenizer.apply_chat_template(turns, tokenize=False, add_generation_prompt=True) == expected


@pytest.mark.parametrize(
    ("model", "settings"),
    [
        ("base", {"target_modules": ["q_proj", "down_proj"], "modules_to_save": ["norm"], "use_rslora": True}),
        (
            "base",
            {
                "target_modules": "all-linear",
                "rank_pattern": {"up_proj": 2},
                "alpha_pattern": {"layers.3.mlp.up_proj": 1},
            },
        ),
        ("gpt2", {"target_modules": ["c_attn", "wpe"], "fan_in_fan_out": True}),
    ],
)
def test_adapters_fold_in_as_peft_folds_them(repo, tmp_path, model, settings):
    adapted = get_peft_model(
        AutoModelForCausalLM.from_pretrained(repo / model, dtype=torch.float32), LoraConfig(r=4, **settings)
    )
    with torch.no_grad():
        for parameter in (parameter for parameter in adapted.parameters() if parameter.requires_grad):
            parameter.add_(0.01 * torch.randn_like(parameter))
    adapted.save_pretrained(tmp_path)
    reference = {
        name.removeprefix("transformer."): weight for name, weight in adapted.merge_and_unload().state_dict().items()
    }
    del reference["lm_head.weight"]
    recipe = {"merge_method": "passthrough", "models": [{"model": f"{model}+{tmp_path}"}], "dtype": "float32"}
    assert_matches(ours(repo, recipe), reference)


def test_gpt2_merges_with_a_renamed_copy_in_a_pytorch_file(repo):
    model = AutoModelForCausalLM.from_pretrained(repo / "gpt2")
    with torch.no_grad():
        for parameter in model.parameters():
            parameter.mul_(1 + 0.1 * torch.randn_like(parameter))
    model.config.save_pretrained(repo / "gpt2-bin")
    torch.save(model.state_dict(), repo / "gpt2-bin/pytorch_model.bin")
    recipe = {
        "merge_method": "slerp",
        "base_model": "gpt2",
        "models": listed(**{"gpt2-bin": {}}),
        "parameters": {"t": [0.2, 0.9]},
    }
    found = {f"transformer.{name}": weight for name, weight in ours(repo, recipe).items()}
    assert_matches(found, {name: weight for name, weight in theirs(repo, recipe).items() if name != "lm_head.weight"})
