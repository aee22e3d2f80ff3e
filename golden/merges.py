"""Four tiny models, a recipe for each merge method, and each recipe's result in fp32.

mergekit computes the deterministic methods. Its random masks come from torch's global generator,
so the random methods are computed here in NumPy, with the masks that docs/merge.md specifies.
"""

import contextlib
import hashlib
import json
import tempfile
from pathlib import Path
from typing import Any

import numpy as np
import yaml
from mergekit.config import MergeConfiguration
from mergekit.merge import MergeOptions, run_merge
from numpy.typing import NDArray
from safetensors.numpy import load_file, save_file

Tensors = dict[str, NDArray[Any]]
Recipe = dict[str, Any]

SEED = 7
LAYERS, WIDTH, FFN, VOCABULARY = 3, 8, 12, 20
CONFIG = {
    "architectures": ["LlamaForCausalLM"],
    "model_type": "llama",
    "dtype": "float32",
    "hidden_size": WIDTH,
    "intermediate_size": FFN,
    "num_hidden_layers": LAYERS,
    "num_attention_heads": 2,
    "vocab_size": VOCABULARY,
}


def models() -> dict[str, Tensors]:
    shapes = {"model.embed_tokens": (VOCABULARY, WIDTH), "model.norm": (WIDTH,), "lm_head": (VOCABULARY, WIDTH)}
    layer = {f"self_attn.{part}_proj": (WIDTH, WIDTH) for part in "qkvo"}
    layer |= {"mlp.gate_proj": (FFN, WIDTH), "mlp.up_proj": (FFN, WIDTH), "mlp.down_proj": (WIDTH, FFN)}
    norms = {"input_layernorm": (WIDTH,), "post_attention_layernorm": (WIDTH,)}
    shapes |= {
        f"model.layers.{index}.{name}": shape for index in range(LAYERS) for name, shape in (layer | norms).items()
    }
    random = np.random.default_rng(1)
    base = {f"{name}.weight": random.normal(len(shape) == 1, 0.5, shape) for name, shape in shapes.items()}
    # The fine-tunes share part of their change, as real ones do.
    shared = {name: random.normal(0, 0.1, weight.shape) for name, weight in base.items()}
    tuned = {
        model: {name: weight + shared[name] + random.normal(0, 0.15, weight.shape) for name, weight in base.items()}
        for model in "abc"
    }
    return {
        model: {name: weight.astype(np.float32) for name, weight in tensors.items()}
        for model, tensors in ({"base": base} | tuned).items()
    }


def recipe(method: str, base: str | None, inputs: dict[str, Recipe], **shared: Any) -> Recipe:
    listed = [{"model": name} | ({"parameters": own} if own else {}) for name, own in inputs.items()]
    return (
        {"merge_method": method, "models": listed}
        | ({"base_model": base} if base else {})
        | ({"parameters": shared} if shared else {})
    )


def source(model: str, first: int, end: int, **own: Any) -> Recipe:
    return {"model": model, "layer_range": [first, end]} | ({"parameters": own} if own else {})


def recipes() -> dict[str, Recipe]:
    plain: dict[str, Recipe] = {"a": {}, "b": {}, "c": {}}
    weighted = {"a": {"weight": 0.7}, "b": {"weight": 0.4}, "c": {"weight": -0.15}}
    positive = {"a": {"weight": 0.7}, "b": {"weight": 0.4}, "c": {"weight": 0.2}}
    pair = {"a": {"weight": 0.7}, "b": {"weight": 0.4}}
    sparse = {
        name: own | {"density": density}
        for (name, own), density in zip(positive.items(), (0.3, 0.55, 0.8), strict=True)
    }
    band = {name: own | {"gamma": 0.07} for name, own in sparse.items()}
    filtered = [
        {"filter": "self_attn", "value": [0, 0.4, 0.25, 1]},
        {"filter": "mlp", "value": [1, 0.2]},
        {"value": 0.5},
    ]
    scale = [{"filter": "o_proj", "value": 0.5}, {"filter": "down_proj", "value": [0.3, 0.7]}, {"value": 1}]
    return {
        "slerp": recipe("slerp", "a", {"a": {}, "b": {}}, t=filtered),
        "ties": recipe("ties", "base", sparse),
        "ties-rescaled": recipe("ties", "base", sparse, normalize=False, rescale=True, **{"lambda": [0.5, 1.2]}),
        "task_arithmetic": recipe("task_arithmetic", "base", weighted | {"b": {"weight": filtered}}, **{"lambda": 0.9}),
        "task_arithmetic-normalized": recipe("task_arithmetic", "base", weighted, normalize=True),
        "passthrough": {
            "merge_method": "passthrough",
            "slices": [
                {"sources": [part]} for part in (source("a", 0, 2), source("b", 1, 3, scale=scale), source("c", 2, 3))
            ],
        },
        "linear": recipe("linear", None, weighted),
        "linear-slices": {
            "merge_method": "linear",
            "parameters": {"weight": [0.2, 0.9], "normalize": False},
            "slices": [
                {"sources": [source("a", 0, 2), source("b", 1, 3, weight=0.3)]},
                {"sources": [source("c", 2, 3), source("a", 0, 1)], "parameters": {"weight": 0.6}},
            ],
        },
        "breadcrumbs": recipe("breadcrumbs", "base", band),
        "breadcrumbs_ties": recipe("breadcrumbs_ties", "base", band),
        "nuslerp": recipe("nuslerp", "base", pair),
        "nuslerp-rows": recipe("nuslerp", None, pair, nuslerp_flatten=False),
        "nuslerp-columns": recipe("nuslerp", "base", pair, nuslerp_flatten=False, nuslerp_row_wise=True),
        "multislerp": recipe("multislerp", "base", positive),
        "multislerp-no-base": recipe("multislerp", None, positive, normalize_weights=False),
        "karcher": recipe("karcher", None, plain),
        "model_stock": recipe("model_stock", "base", plain),
        "model_stock-rows": recipe("model_stock", "base", plain, filter_wise=True),
        "nearswap": recipe("nearswap", "base", {"a": {}}, t=0.1),
        "sce": recipe("sce", "base", plain, select_topk=0.6),
        "arcee_fusion": recipe("arcee_fusion", "base", {"a": {}}),
        "ram": recipe("ram", "base", plain, epsilon=0.1),
        "ramplus_tl": recipe("ramplus_tl", "base", plain, epsilon=0.15, r=0.5, alpha=3.0),
        **{method: recipe(method, "base", sparse) for method in ("dare_linear", "dare_ties", "della_linear", "della")},
    }


def draws(label: str, count: int) -> NDArray[Any]:
    """SplitMix64 by position. Each output gives two draws, from its low half and then its high."""
    key = np.frombuffer(hashlib.sha256(SEED.to_bytes(8, "little") + label.encode()).digest()[:8], "<u8")
    state = key + np.arange(1, count // 2 + 2, dtype=np.uint64) * np.uint64(0x9E3779B97F4A7C15)
    for shift, factor in ((30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB), (31, 1)):
        state = (state ^ state >> np.uint64(shift)) * np.uint64(factor)
    halves: NDArray[Any] = state.astype("<u8").view("<u4")[:count]
    draws: NDArray[Any] = (halves >> 8) / 2**24
    return draws


def random_merge(settings: Recipe, inputs: dict[str, Tensors]) -> Tensors:
    method, merged = settings["merge_method"], {}
    weights = np.array([entry["parameters"]["weight"] for entry in settings["models"]])
    for name, base in inputs["base"].items():
        updates = []
        for position, entry in enumerate(settings["models"]):
            delta = (inputs[entry["model"]][name] - base).astype(np.float64)
            chance = entry["parameters"]["density"]
            if method.startswith("della"):
                ranks = np.abs(delta).argsort(axis=-1, kind="stable").argsort(axis=-1)
                chance = chance - 0.15 + 0.3 * ranks / (delta.shape[-1] - 1)
            kept = delta * (draws(f"{position}:{name}", delta.size).reshape(delta.shape) < chance)
            updates.append(weights[position] * kept * (np.abs(delta).sum() / np.abs(kept).sum() if kept.any() else 1))
        stacked = np.stack(updates)
        votes = (
            np.ones_like(stacked)
            if method.endswith("linear")
            else np.sign(stacked) == np.where(stacked.sum(0) >= 0, 1, -1)
        )
        divisor = np.tensordot(weights, votes, 1) if method == "della" else np.ones_like(base)
        merged[name] = (base + (stacked * votes).sum(0) / np.where(divisor == 0, 1, divisor)).astype(np.float32)
    return merged


def mergekit_merge(settings: Recipe, folder: Path) -> Tensors:
    with tempfile.TemporaryDirectory() as output, contextlib.chdir(folder):
        options = MergeOptions(write_model_card=False, copy_tokenizer=False, quiet=True)
        run_merge(MergeConfiguration.model_validate(settings), output, options)
        merged: Tensors = load_file(Path(output) / "model.safetensors")
        return merged


def write(folder: Path) -> None:
    inputs = models()
    for name, tensors in inputs.items():
        (folder / name).mkdir()
        (folder / name / "config.json").write_text(json.dumps(CONFIG) + "\n")
        save_file(tensors, folder / name / "model.safetensors", {"format": "pt"})
    for name, settings in recipes().items():
        settings["dtype"] = "float32"
        (folder / f"{name}.yml").write_text(
            yaml.safe_dump(json.loads(json.dumps(settings)), default_flow_style=None, sort_keys=False)
        )
        is_random = name.startswith(("dare", "della"))
        save_file(
            random_merge(settings, inputs) if is_random else mergekit_merge(settings, folder),
            folder / f"{name}.safetensors",
        )
