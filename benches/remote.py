"""Push and pull beside DVC, on one SeaweedFS server: SmolLM2-360M, its fine-tune and two merges.

Each pull goes into a new clone and ends with all four models on disk.
"""

import os
import shutil
from pathlib import Path

from harness import ORACLES, RUNS, SCRUPLE, Command, Cost, Targets, copy_model, median, model, run, scratch
from services import BUCKET, Island, island

DVC = ORACLES / "dvc/bin/dvc"
RECIPES = {
    "slerp": "{merge_method: slerp, base_model: base, models: [{model: chat}], parameters: {t: 0.5}}",
    "ties": "{merge_method: ties, base_model: base, models: [{model: chat}], parameters: {weight: 1, density: 0.5}}",
}
MODELS = ["base", "chat", *RECIPES]


def prepare(ours: Path, theirs: Path) -> None:
    run(ours.parent, [SCRUPLE, "init", ours], ["git", "init", "-q", theirs])
    copy_model(model("HuggingFaceTB/SmolLM2-360M"), ours / "base")
    copy_model(model("HuggingFaceTB/SmolLM2-360M-Instruct"), ours / "chat")
    run(ours, [SCRUPLE, "commit", "-m", "Add", "base", "chat"])
    for name, recipe in RECIPES.items():
        (ours / "recipe.yml").write_text(recipe)
        run(ours, [SCRUPLE, "merge", "recipe.yml", "-o", name, "--no-verify"])
    for name in MODELS:
        shutil.move(ours / name, theirs / name)
    run(theirs, [DVC, "init"], [DVC, "config", "core.check_update", "false"], [DVC, "add", *MODELS])


def transfer(services: Island, folder: Path, command: Command) -> tuple[Cost, int]:
    os.sync()
    before = services.bytes_moved()
    return run(folder, [*services.enter(folder), *command]), services.bytes_moved() - before


def measure(folder: Path, tool: str) -> list[tuple[Cost, int]]:
    """A push to an empty server, then a pull."""
    source, copy = folder / tool, folder / "copy"
    with scratch() as disk, island(disk) as services:
        services.start_s3()
        pushed = transfer(services, source, [SCRUPLE if tool == "scruple" else DVC, "push"])
        run(folder, ["git", "clone", "-q", source, copy])
        pulled = transfer(services, copy, [SCRUPLE, "checkout"] if tool == "scruple" else [DVC, "pull"])
    for name in MODELS:
        run(folder, ["diff", "-r", copy / name, folder / "DVC" / name])
    shutil.rmtree(copy)
    return [pushed, pulled]


def main() -> None:
    targets = Targets()
    with scratch() as folder:
        prepare(folder / "scruple", folder / "DVC")
        run(folder / "scruple", [SCRUPLE, "remote", "add", "origin", f"s3://{BUCKET}/ours"])
        remote: Command = [DVC, "remote", "add", "-d", "origin", f"s3://{BUCKET}/theirs"]
        run(folder / "DVC", remote, ["git", "add", "."], ["git", "commit", "-qm", "Add"])
        ours, theirs = ([measure(folder, tool) for _ in range(RUNS)] for tool in ("scruple", "DVC"))
    for at, job in enumerate(("push", "pull")):
        own, peer = (median([found[at][0] for found in runs]) for runs in (ours, theirs))
        print(f"{job}: scruple {own}, DVC {peer}")
        targets.at_least("  speed-up", peer.seconds / own.seconds, 2)
        targets.at_most("  share of DVC's bytes", ours[0][at][1] / theirs[0][at][1], 0.35)
    targets.exit()


if __name__ == "__main__":
    main()
