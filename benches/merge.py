"""Every merge method beside mergekit, on SmolLM2-360M in bf16. Name methods to time only those.

scruple starts each run from a store that holds the inputs and not the result, and is timed until
the result is stored, synced, committed and checked out.
"""

import json
import os
import shutil
import statistics
import sys
from pathlib import Path
from typing import Any

from harness import ORACLES, PYTHON, SCRUPLE, Cost, Targets, copy_model, model, repeat, run, scratch

MERGEKIT = ORACLES / "venv" / "bin" / "mergekit-yaml"
HEADLINE = ("slerp", "task_arithmetic", "ties", "dare_ties")

# Only one fine-tune of this size is published, so a second is made: the first one's changes to the
# base, shuffled within each tensor.
SECOND_FINE_TUNE = """
import shutil, sys, torch
from safetensors.torch import load_file, save_file
base, tuned, output = sys.argv[1:]
shutil.copytree(tuned, output, ignore=shutil.ignore_patterns("*.safetensors"))
before, after = (load_file(f"{folder}/model.safetensors") for folder in (base, tuned))
for name, weight in before.items():
    change = (after[name].float() - weight.float()).flatten()
    after[name] = (weight.float() + change.roll(change.numel() // 3 + 1).view_as(weight)).to(weight.dtype)
save_file(after, f"{output}/model.safetensors", metadata={"format": "pt"})
"""


def recipes() -> dict[str, dict[str, Any]]:
    def recipe(models: str, each: dict[str, float], base: bool = True, **shared: float) -> dict[str, Any]:
        listed = [{"model": name, "parameters": each} for name in models.split()]
        return {"models": listed, "parameters": shared, "dtype": "bfloat16"} | ({"base_model": "base"} if base else {})

    weighted, sparse = {"weight": 0.5}, {"weight": 0.5, "density": 0.5}
    thinning = ["ties", "dare_linear", "dare_ties", "breadcrumbs", "breadcrumbs_ties", "della_linear", "della"]
    slices = [{"sources": [{"model": name, "layer_range": span}]} for name, span in (("a", [0, 24]), ("b", [8, 32]))]
    return {
        "slerp": recipe("base a", {}, t=0.5),
        "task_arithmetic": recipe("a b", weighted),
        **{method: recipe("a b", sparse) for method in thinning},
        "linear": recipe("a b", weighted, base=False),
        "passthrough": {"slices": slices, "dtype": "bfloat16"},
        "nuslerp": recipe("a b", weighted),
        "multislerp": recipe("a b", weighted),
        "karcher": recipe("base a b", {}, base=False),
        "model_stock": recipe("a b", {}),
        "nearswap": recipe("a", {}, t=0.001),
        "sce": recipe("a b", {}, select_topk=0.5),
        "arcee_fusion": recipe("a", {}),
        "ram": recipe("a b", {}),
        "ramplus_tl": recipe("a b", {}),
    }


def time_scruple(folder: Path, *options: str) -> Cost:
    packs = folder / ".git/scruple/packs"
    before = set(packs.iterdir())
    cost = run(folder, [SCRUPLE, "merge", "recipe.yml", "-o", "merged", *options], allowed=(0, 3))
    run(folder, ["git", "reset", "-q", "--hard", "HEAD~"])
    shutil.rmtree(folder / "merged")
    for pack in set(packs.iterdir()) - before:
        pack.unlink()
    shutil.rmtree(folder / ".git/scruple/unsynced", ignore_errors=True)
    os.sync()
    return cost


def time_mergekit(folder: Path) -> Cost:
    cost = run(folder, [MERGEKIT, "recipe.yml", "theirs", "--no-write-model-card", "--quiet"])
    shutil.rmtree(folder / "theirs")
    os.sync()
    return cost


def prepare(folder: Path, base: Path, tuned: Path) -> None:
    copy_model(base, folder / "base")
    copy_model(tuned, folder / "a")
    run(folder, [PYTHON, "-c", SECOND_FINE_TUNE, "base", "a", "b"], [SCRUPLE, "init", "."])
    run(folder, [SCRUPLE, "commit", "-m", "Add the inputs", "base", "a", "b"])
    os.sync()


def write_recipe(folder: Path, method: str) -> None:
    (folder / "recipe.yml").write_text(json.dumps({"merge_method": method} | recipes()[method]))


def large_peak(method: str) -> float:
    """Peak RSS on three 1.7B models. Only one is published, so the others are edits of it."""
    with scratch() as folder:
        for offset, name in enumerate(("base", "a", "b")):
            copy_model(model("HuggingFaceTB/SmolLM2-1.7B-Instruct"), folder / name)
            with (folder / name / "model.safetensors").open("r+b") as file:
                file.seek(8 + int.from_bytes(file.read(8), "little"))
                flip = bytes(byte ^ offset for byte in range(256))
                while piece := bytearray(file.read(1 << 24)):
                    piece[::2] = piece[::2].translate(flip)
                    file.seek(-len(piece), os.SEEK_CUR)
                    file.write(piece)
        run(folder, [SCRUPLE, "init", "."], [SCRUPLE, "commit", "-m", "Add the inputs", "base", "a", "b"])
        write_recipe(folder, method)
        cost = time_scruple(folder)
        print(f"{method} of three 1.7B models, with validation: {cost.seconds:.1f} s")
        return cost.peak_mib


def main() -> None:
    methods = sys.argv[1:] or list(recipes())
    targets, speedups = Targets(), {}
    with scratch() as folder:
        prepare(folder, model("HuggingFaceTB/SmolLM2-360M"), model("HuggingFaceTB/SmolLM2-360M-Instruct"))
        run(folder, [MERGEKIT, "--help"])
        for method in methods:
            write_recipe(folder, method)
            theirs = time_mergekit(folder)
            ours = repeat(lambda: time_scruple(folder, "--no-verify"))
            verified = repeat(lambda: time_scruple(folder))
            print(
                f"{method}: mergekit {theirs.seconds:.2f} s, {theirs.peak_mib:.0f} MiB; "
                f"scruple {ours.seconds:.2f} s, {ours.peak_mib:.0f} MiB; "
                f"with validation {verified.seconds:.2f} s, {verified.peak_mib:.0f} MiB"
            )
            speedups[method] = theirs.seconds / ours.seconds
            targets.at_least("  speed-up", speedups[method], 5)
            targets.at_least("  speed-up with validation", theirs.seconds / verified.seconds, 3)
            targets.at_most("  share of mergekit's peak RSS", ours.peak_mib / theirs.peak_mib, 0.25)
    if set(HEADLINE) <= set(methods):
        targets.at_least("geometric mean", statistics.geometric_mean(speedups[method] for method in HEADLINE), 10)
    if not sys.argv[1:]:
        targets.at_most("peak RSS in MiB on 1.7B models", large_peak("ties"), 1024)
    targets.exit()


if __name__ == "__main__":
    main()
