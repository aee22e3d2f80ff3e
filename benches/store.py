"""What relatives cost in the store, and how fast differences are committed and checked out."""

import os
import shutil
import subprocess
from pathlib import Path

from harness import (
    PYTHON,
    RUNS,
    SCRUPLE,
    Command,
    Cost,
    Targets,
    copy_model,
    median,
    model,
    repeat,
    run,
    scratch,
    size_of,
)
from keep import DVC, TOOLS, measure

from merge import SECOND_FINE_TUNE, write_recipe

CHECKPOINTS = 200

RESAVE = """
import shutil, sys, torch
from safetensors.torch import load_file, save_file
source, output, dtype, shards = sys.argv[1:]
shutil.copytree(source, output, ignore=shutil.ignore_patterns("*.safetensors"))
weights = load_file(f"{source}/model.safetensors")
weights = [(name, weight.to(getattr(torch, dtype))) for name, weight in weights.items()]
for shard in range(int(shards)):
    save_file(dict(weights[shard :: int(shards)]), f"{output}/model-{shard}.safetensors", metadata={"saved": "again"})
"""

# A random walk of a real model's embedding, in steps of 1% of its deviation. It saves on each line of input.
TRAINER = """
import sys, torch
from safetensors.torch import load_file, save_file
torch.manual_seed(0)
weight = load_file(sys.argv[1])["model.embed_tokens.weight"].float().flatten()
noise = torch.randn(2 * len(weight)) * weight.std() / 100
for _ in sys.stdin:
    weight += noise[torch.randint(len(weight), ()) :][: len(weight)]
    save_file({"weight": weight.bfloat16()}, "model.safetensors")
    print(flush=True)
"""


def share(folder: Path, name: str, command: Command) -> float:
    """What a command adds to the store, over the size of the artifact that it makes."""
    before, path = size_of(folder / ".git/scruple/packs"), folder / name
    run(folder, command)
    return (size_of(folder / ".git/scruple/packs") - before) / (size_of(path) or path.stat().st_size)


def commit(folder: Path, name: str) -> float:
    return share(folder, name, [SCRUPLE, "commit", "-m", "Add a model", name])


def family(targets: Targets, size: str) -> None:
    with scratch() as folder:
        copy_model(model(f"HuggingFaceTB/SmolLM2-{size}"), folder / "base")
        copy_model(model(f"HuggingFaceTB/SmolLM2-{size}-Instruct"), folder / "a")
        run(folder, [SCRUPLE, "init", "."], [PYTHON, "-c", SECOND_FINE_TUNE, "base", "a", "b"])
        commit(folder, "base")
        targets.at_most(f"{size}-Instruct, given its base", commit(folder, "a"), 0.46)
        commit(folder, "b")
        most = {"linear": 0.01, "slerp": 0.01, "task_arithmetic": 0.01, "ties": 0.2, "dare_ties": 0.2}
        for method, target in (most | ({"passthrough": 0.001} if size == "360M" else {})).items():
            write_recipe(folder, method)
            command: Command = [SCRUPLE, "merge", "recipe.yml", "-o", method, "--no-verify"]
            targets.at_most(f"  {method}", share(folder, method, command), target)
        run(folder, [PYTHON, "-c", RESAVE, "a", "sharded", "bfloat16", "3"])
        targets.at_most("  re-sharded, with new metadata", commit(folder, "sharded"), 0.001)
        targets.at_most("  bf16 GGUF", share(folder, "a.gguf", [SCRUPLE, "convert", "a", "-o", "a.gguf"]), 0.1)


def other_types() -> None:
    name = "distilbert/distilbert-base-uncased"
    for dtype in ("float32", "float16"):
        with scratch() as folder:
            run(folder, [SCRUPLE, "init", "."])
            for path, source in (("base", name), ("tuned", f"{name}-finetuned-sst-2-english")):
                run(folder, [PYTHON, "-c", RESAVE, model(source), path, dtype, "1"])
            print(f"DistilBERT in {dtype}: {commit(folder, 'base'):.4f}, its fine-tune {commit(folder, 'tuned'):.4f}")


def speed(targets: Targets) -> None:
    base, tuned = model("HuggingFaceTB/SmolLM2-360M"), model("HuggingFaceTB/SmolLM2-360M-Instruct")

    def one_round() -> list[Cost]:
        with scratch() as folder:
            run(folder, [SCRUPLE, "init", "."], [SCRUPLE, "import", base, "-o", "base", "--no-checkout"])
            copy_model(tuned, folder / "model")
            ours = [run(folder, *TOOLS["scruple"].commit)]
            shutil.rmtree(folder / "model")
            os.sync()
            ours.append(run(folder, [SCRUPLE, "checkout"]))
        with scratch() as folder:
            run(folder, ["git", "init", "-q"], *TOOLS["DVC"].setup)
            copy_model(tuned, folder / "model")
            dvc = run(folder, [DVC, "add", "model"])
        return [*ours, dvc, measure(TOOLS["git-lfs"], tuned)[0]["checkout"]]

    rounds = [one_round() for _ in range(RUNS)]
    add, checkout, dvc, lfs = (median(costs).seconds for costs in zip(*rounds, strict=True))
    print(f"360M-Instruct: commit {add:.2f} s, dvc add {dvc:.2f} s; checkout {checkout:.2f} s, git-lfs {lfs:.2f} s")
    targets.at_least("delta commit, over dvc add", dvc / add, 1.5)
    targets.at_least("delta checkout, over git-lfs", lfs / checkout, 2)


def checkpoints(targets: Targets) -> None:
    weights = model("HuggingFaceTB/SmolLM2-135M") / "model.safetensors"
    with scratch() as folder:
        run(folder, [SCRUPLE, "init", "."])
        pipe, shares = subprocess.PIPE, []
        with subprocess.Popen(
            [PYTHON, "-c", TRAINER, weights], cwd=folder, stdin=pipe, stdout=pipe, bufsize=0
        ) as train:
            assert train.stdin and train.stdout
            for _ in range(CHECKPOINTS):
                train.stdin.write(b"\n")
                train.stdout.readline()
                shares.append(commit(folder, "model.safetensors"))

        def export(back: int) -> Cost:
            cost = run(folder, [SCRUPLE, "checkout", f"HEAD~{back}:model.safetensors", "-o", "export"])
            (folder / "export").unlink()
            return cost

        second, last = repeat(lambda: export(CHECKPOINTS - 2), 7).seconds, repeat(lambda: export(0), 7).seconds
    print(f"{CHECKPOINTS} checkpoints: the second takes {shares[1]:.3f}, and all {sum(shares) / CHECKPOINTS:.3f}")
    print(f"  the second checks out in {second:.3f} s, the last in {last:.3f} s")
    targets.at_most("checkout of the last, over the second", last / second, 2)


def main() -> None:
    targets = Targets()
    family(targets, "135M")
    family(targets, "360M")
    other_types()
    speed(targets)
    checkpoints(targets)
    targets.exit()


if __name__ == "__main__":
    main()
