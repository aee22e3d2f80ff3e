"""Quantized blocks with the values that llama.cpp's `gguf` package decodes them to, and the reverse."""

from pathlib import Path
from typing import Any

import numpy as np
from gguf import GGML_QUANT_SIZES, GGMLQuantizationType, quants
from numpy.typing import NDArray
from safetensors.numpy import save_file

DECODED = ["Q4_0", "Q4_1", "Q5_0", "Q5_1", "Q8_0", "Q2_K", "Q3_K", "Q4_K", "Q5_K", "Q6_K", "IQ4_NL", "IQ4_XS"]
ENCODED = ["Q4_0", "Q4_1", "Q5_0", "Q5_1", "Q8_0"]


def write(folder: Path) -> None:
    random = np.random.default_rng(1)
    tensors: dict[str, NDArray[Any]] = {}
    for name in DECODED:
        kind = GGMLQuantizationType[name]
        elements, size = GGML_QUANT_SIZES[kind]
        candidates = random.integers(0, 256, (2048 // elements, size), dtype=np.uint8)
        with np.errstate(all="ignore"):
            values = quants.dequantize(candidates, kind)
        finite = np.flatnonzero(np.isfinite(values).all(axis=1))[: 512 // elements]
        tensors[f"{name}.bytes"], tensors[f"{name}.values"] = candidates[finite], values[finite]

    weights = random.normal(0, 0.02, (32, 32)).astype(np.float32)
    weights[0] = 0
    weights[1, [3, 9]] = -0.5, 0.5
    weights[2] = np.arange(32) * 8 - 127.5
    weights[2, 0] = -127
    tensors["weights"] = weights
    for name in ENCODED:
        tensors[f"{name}.encoded"] = quants.quantize(weights, GGMLQuantizationType[name])
    save_file(tensors, folder / "blocks.safetensors")
