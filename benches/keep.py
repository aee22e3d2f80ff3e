"""Commit, checkout and status beside git-lfs and DVC, on SmolLM2-1.7B-Instruct (3.4 GB).

scruple's commit is timed until its data is synced. The peers do not sync and are not made to.
"""

import json
import os
import shutil
import struct
from dataclasses import dataclass
from pathlib import Path

from harness import (
    ORACLES,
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

DVC = ORACLES / "dvc" / "bin" / "dvc"
GIT_COMMIT: Command = ["git", "commit", "-qm", "Add a model"]


@dataclass(frozen=True)
class Tool:
    setup: list[Command]
    commit: list[Command]
    checkout: Command
    status: Command
    store: str


TOOLS = {
    "scruple": Tool(
        setup=[[SCRUPLE, "init", "."]],
        commit=[[SCRUPLE, "commit", "-m", "Add a model", "model"]],
        checkout=[SCRUPLE, "checkout"],
        status=[SCRUPLE, "status"],
        store=".git/scruple",
    ),
    "git-lfs": Tool(
        setup=[["git", "lfs", "install", "--local"], ["git", "lfs", "track", "*.safetensors"]],
        commit=[["git", "add", "."], GIT_COMMIT],
        checkout=["git", "checkout", "--", "model"],
        status=["git", "status"],
        store=".git/lfs/objects",
    ),
    "DVC": Tool(
        setup=[[DVC, "init"], [DVC, "config", "core.check_update", "false"]],
        commit=[[DVC, "add", "model"], ["git", "add", "."], GIT_COMMIT],
        checkout=[DVC, "checkout"],
        status=[DVC, "status"],
        store=".dvc/cache",
    ),
}


def measure(tool: Tool, source: Path) -> tuple[dict[str, Cost], float]:
    """One fresh repository: the cost of each job, and the store's size over the model's."""
    with scratch() as folder:
        run(folder, ["git", "init", "-q"], *tool.setup)
        copy_model(source, folder / "model")
        costs = {"commit": run(folder, *tool.commit)}
        shutil.rmtree(folder / "model")
        os.sync()
        costs["checkout"] = run(folder, tool.checkout)
        os.sync()
        costs["status"] = repeat(lambda: run(folder, tool.status), 5)
        for file in source.iterdir():
            run(folder, ["cmp", file, folder / "model" / file.name])
        return costs, size_of(folder / tool.store) / size_of(source)


def write_tenfold(source: Path, destination: Path) -> None:
    """Ten copies of a model's tensors, each with other signs so that no block repeats."""
    with (source / "model.safetensors").open("rb") as file:
        (length,) = struct.unpack("<Q", file.read(8))
        tensors = json.loads(file.read(length))
        tensors.pop("__metadata__", None)
        size = max(tensor["data_offsets"][1] for tensor in tensors.values())
        header = json.dumps(
            {
                f"copy{copy}.{name}": tensor | {"data_offsets": [copy * size + end for end in tensor["data_offsets"]]}
                for copy in range(10)
                for name, tensor in tensors.items()
            }
        ).encode()
        destination.mkdir()
        with (destination / "model.safetensors").open("wb") as output:
            output.write(struct.pack("<Q", len(header)) + header)
            for copy in range(10):
                file.seek(8 + length)
                while piece := bytearray(file.read(1 << 22)):
                    signs = slice(1 + 2 * copy, None, 512)
                    piece[signs] = bytes(byte ^ 0x80 for byte in piece[signs])
                    output.write(piece)


def main() -> None:
    source = model("HuggingFaceTB/SmolLM2-1.7B-Instruct")
    # The tools take turns, so that a slow spell of the machine falls on all of them.
    rounds = [{name: measure(tool, source) for name, tool in TOOLS.items()} for _ in range(RUNS)]
    jobs = ("commit", "checkout", "status")
    cost = {(name, job): median([each[name][0][job] for each in rounds]) for name in TOOLS for job in jobs}
    for name in TOOLS:
        figures = ", ".join(f"{job} {cost[name, job].seconds:.3f} s" for job in jobs)
        peak = max(cost[name, job].peak_mib for job in jobs)
        print(f"{name:8} {figures}, stored {rounds[0][name][1]:.4f}, peak RSS {peak:.0f} MiB", flush=True)

    def speedup(job: str, *peers: str) -> float:
        return min(cost[peer, job].seconds for peer in peers) / cost["scruple", job].seconds

    targets = Targets()
    targets.at_least("commit, over the faster peer", speedup("commit", "DVC", "git-lfs"), 2.5)
    targets.at_least("checkout, over git-lfs", speedup("checkout", "git-lfs"), 4)
    targets.at_least("checkout, over DVC", speedup("checkout", "DVC"), 1)
    targets.at_least("status, over DVC", speedup("status", "DVC"), 10)
    targets.at_most("stored fraction", rounds[0]["scruple"][1], 0.68)
    targets.at_most("peak RSS in MiB", max(cost["scruple", job].peak_mib for job in jobs), 512)

    with scratch() as folder:
        write_tenfold(model("HuggingFaceTB/SmolLM2-360M"), folder / "tenfold")
        costs, fraction = measure(TOOLS["scruple"], folder / "tenfold")
    figures = ", ".join(f"{job} {costs[job].seconds:.3f} s" for job in jobs)
    print(f"ten times SmolLM2-360M: {figures}, stored {fraction:.4f}")
    targets.at_most("peak RSS in MiB, at ten times SmolLM2-360M", max(each.peak_mib for each in costs.values()), 512)
    targets.exit()


if __name__ == "__main__":
    main()
