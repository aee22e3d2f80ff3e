"""The memory that a generated model with Llama-2-7B's shape takes to calibrate and quantize.

The arguments are the layers (32) and the chunks (64). Depth and chunks each cost time and disk, so
`32 4` and `2 64` together show as much as the whole, in a tenth of the time.
"""

import json
import shutil
import sys

from harness import PYTHON, SCRUPLE, Targets, model, run, scratch

WRITE_LAYER = """
import torch
from transformers import LlamaConfig, LlamaForCausalLM
torch.manual_seed(0)
shape = {"hidden_size": 4096, "intermediate_size": 11008, "num_attention_heads": 32, "vocab_size": 49152}
LlamaForCausalLM(LlamaConfig(num_hidden_layers=1, **shape)).bfloat16().save_pretrained("layer")
"""


def main() -> None:
    (layers, chunks), targets = sys.argv[1:] or ["32", "64"], Targets()
    with scratch() as folder:
        run(folder, [PYTHON, "-c", WRITE_LAYER])
        for file in model("HuggingFaceTB/SmolLM2-135M").glob("tokenizer*.json"):
            shutil.copy(file, folder / "layer")
        # Every layer has the same weights, so the model takes little disk.
        slices = [{"sources": [{"model": "layer", "layer_range": [0, 1]}]}] * int(layers)
        (folder / "recipe.yml").write_text(json.dumps({"merge_method": "passthrough", "slices": slices}))
        run(
            folder,
            [SCRUPLE, "init", "."],
            [SCRUPLE, "merge", "recipe.yml", "-o", "model", "--no-checkout", "--no-verify"],
        )
        size = str(250 + 115 * int(layers))
        for job in (["calibrate", "--chunks", chunks], ["quantize", "--size", size, "--calibration", "calibrate"]):
            output = "calibrate" if job[0] == "calibrate" else "build.gguf"
            cost = run(folder, [SCRUPLE, *job, "model", "-o", output, "--no-checkout"])
            print(f"{job[0]}: {cost}")
            targets.at_most("  peak RSS in MiB", cost.peak_mib, 8192)
    targets.exit()


if __name__ == "__main__":
    main()
