"""A tiny seeded model of each architecture, with the logits that transformers gives for it."""

import json
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import save_file
from transformers import AutoConfig, AutoModelForCausalLM, AutoModelForImageTextToText

SHAPE = {"hidden_size": 16, "intermediate_size": 24, "num_hidden_layers": 2, "max_position_embeddings": 128}
HEADS = {"num_attention_heads": 4, "num_key_value_heads": 2, "head_dim": 8}
WINDOW = {"sliding_window": 5}
HYBRID = {
    "layer_types": ["linear_attention", "full_attention"],
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 4,
    "linear_key_head_dim": 8,
    "linear_value_head_dim": 8,
    "head_dim": 16,
    "rope_parameters": {
        "rope_type": "default",
        "rope_theta": 1e4,
        "partial_rotary_factor": 0.5,
        "mrope_section": [2, 1, 1],
    },
}


def rope(kind: str, **more: float) -> dict[str, Any]:
    return {"rope_parameters": {"rope_type": kind, "rope_theta": 500.0, "factor": 4.0, **more}}


# The name of each case, its model type, and how it differs from SHAPE and HEADS.
CASES: dict[str, tuple[str, dict[str, Any]]] = {
    "llama": ("llama", {}),
    "llama-biases": ("llama", {"attention_bias": True, "mlp_bias": True, "tie_word_embeddings": True} | rope("linear")),
    "llama3": ("llama", rope("llama3", original_max_position_embeddings=32, low_freq_factor=1.0, high_freq_factor=4.0)),
    "mistral": ("mistral", WINDOW),
    "qwen2": ("qwen2", WINDOW | {"use_sliding_window": True, "max_window_layers": 1}),
    "qwen3": ("qwen3", rope("yarn", original_max_position_embeddings=32)),
    "granite": (
        "granite",
        {"embedding_multiplier": 3.0, "residual_multiplier": 0.3, "attention_multiplier": 0.2, "logits_scaling": 4.0},
    ),
    "gemma": ("gemma", {}),
    "gemma2": (
        "gemma2",
        WINDOW | {"query_pre_attn_scalar": 6, "attn_logit_softcapping": 2.0, "final_logit_softcapping": 3.0},
    ),
    "gemma3": (
        "gemma3_text",
        WINDOW | {"query_pre_attn_scalar": 8, "layer_types": ["sliding_attention", "full_attention"]},
    ),
    "gpt2": ("gpt2", {}),
    "qwen3.5": ("qwen3_5_text", HYBRID),
    "qwen3.5-vision": ("qwen3_5", HYBRID),
}


def build(model_type: str, changes: dict[str, Any], vocabulary: int = 40) -> Any:
    settings = SHAPE | HEADS | {"vocab_size": vocabulary, "bos_token_id": 1, "eos_token_id": 2} | changes
    loader: Any = AutoModelForCausalLM
    if model_type == "gpt2":
        settings = {
            key: value
            for key, value in settings.items()
            if key not in ("num_key_value_heads", "head_dim", "intermediate_size")
        }
    if model_type == "qwen3_5":
        vision = {"depth": 1, "hidden_size": 8, "intermediate_size": 8, "num_heads": 2, "patch_size": 2}
        vision |= {"out_hidden_size": settings["hidden_size"], "num_position_embeddings": 4}
        settings, loader = {"text_config": settings, "vision_config": vision}, AutoModelForImageTextToText
    torch.manual_seed(1)
    model = loader.from_config(AutoConfig.for_model(model_type, **settings), attn_implementation="eager").eval()
    # The usual initial values are so small or so regular that many mistakes would not show.
    with torch.no_grad():
        for parameter in model.parameters():
            parameter.add_(0.25 * torch.randn_like(parameter))
    return model


def write_logits(model: Any, tokens: torch.Tensor, path: Path) -> None:
    with torch.no_grad():
        logits = model(tokens[None]).logits[0].float()
    save_file({"tokens": tokens.int(), "logits": logits.contiguous()}, path)


def write(folder: Path) -> None:
    for name, (model_type, changes) in CASES.items():
        model = build(model_type, changes)
        model.save_pretrained(folder / name)
        (folder / name / "generation_config.json").unlink(missing_ok=True)
        config = json.loads((folder / name / "config.json").read_text())
        (folder / name / "config.json").write_text(json.dumps(config, sort_keys=True) + "\n")
        # Longer than one block of queries, and than every window.
        write_logits(model, torch.randint(3, 40, (70,)), folder / f"{name}.safetensors")

    # PyTorch's two file forms, with a tied head and a tensor that is not contiguous.
    tied = build(*CASES["llama-biases"])
    state = tied.state_dict()
    name = "model.layers.0.mlp.up_proj.weight"
    state[name] = state[name].t().contiguous().t()
    for case, zipped in (("pytorch-zip", True), ("pytorch-plain", False)):
        (folder / case).mkdir()
        (folder / case / "config.json").write_text((folder / "llama-biases" / "config.json").read_text())
        torch.save(state, folder / case / "pytorch_model.bin", _use_new_zipfile_serialization=zipped)
        write_logits(tied, torch.randint(3, 40, (8,)), folder / f"{case}.safetensors")
