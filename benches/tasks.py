"""Task batteries beside their own harnesses. Name `lambada` or `programs` to run only that.

DATA is a folder with lambada_openai.jsonl.gz, HumanEval.jsonl.gz and HumanEvalPlus.jsonl.gz.
"""

import gzip
import json
import os
import shutil
import subprocess
import sys
from pathlib import Path
from typing import Any

from harness import ENVIRONMENT, ORACLES, PYTHON, ROOT, SCRUPLE, Command, Targets, model, run, scratch

DATA = Path(os.environ["DATA"])
HARNESSES = ORACLES / "harnesses/bin"
BWRAP = ORACLES / "tools/bin/bwrap"
THREADS = str(os.cpu_count())
ENVIRONMENT.setdefault("LLAMA_SERVER", str(ORACLES / "llama/bin/llama-server"))
ENVIRONMENT["SCRUPLE_BWRAP"] = str(BWRAP)


def answer(folder: Path, *arguments: str | Path) -> Any:
    return json.loads(subprocess.check_output([SCRUPLE, *arguments, "--json"], cwd=folder, env=ENVIRONMENT))


def confined(folder: Path, *command: str | Path) -> Command:
    """With no network, and only this folder to write in."""
    settings = ["env", f"HOME={folder}", f"HF_HOME={folder}/hub", f"TMPDIR={folder}", "HF_HUB_OFFLINE=1"]
    mounts: Command = ["--ro-bind", "/", "/", "--dev", "/dev", "--proc", "/proc", "--bind", folder, folder]
    return [BWRAP, "--unshare-all", "--die-with-parent", *mounts, *settings, *command]


def lambada(targets: Targets) -> None:
    with scratch() as folder:
        gpt2, data = model("openai-community/gpt2"), DATA / "lambada_openai.jsonl.gz"
        run(folder, [SCRUPLE, "init", "."], [SCRUPLE, "import", gpt2, "-o", "gpt2"])
        run(folder, [SCRUPLE, "battery", "add", "lambada", data, "-o", "lambada"])
        ours = run(folder, [SCRUPLE, "eval", "gpt2", "--battery", "lambada"])
        score = answer(folder, "eval", "gpt2", "--battery", "lambada")
        accuracy = score["passed"] / score["n"]
        print(f"scruple: {ours}, accuracy {accuracy:.4f}, perplexity {score['answer_ppl']:.2f}", flush=True)
        targets.at_most("  distance from the published accuracy", abs(accuracy - 0.3256), 0.00005)
        targets.at_most("  distance from the published perplexity", abs(score["answer_ppl"] - 40.06), 0.005)

        # The harness's own task, reading the same file.
        stock = next(ORACLES.glob("harnesses/lib/*/site-packages/lm_eval/tasks/lambada/lambada_openai.yaml"))
        task = {"include": str(stock), "task": "local", "dataset_path": "json", "dataset_name": None}
        (folder / "tasks").mkdir()
        (folder / "tasks/local.yaml").write_text(
            json.dumps(task | {"dataset_kwargs": {"data_files": {"test": str(data)}}})
        )
        options = ["--tasks", "local", "--include_path", "tasks", "--device", "cpu", "--batch_size", "16"]
        results = ["--log_samples", "--output_path", "results"]
        theirs = run(
            folder, confined(folder, HARNESSES / "lm_eval", "--model_args", "pretrained=gpt2", *options, *results)
        )
        imported = answer(folder, "eval", "gpt2", "--from", next(folder.glob("results/*/samples_*.jsonl")))
        print(f"lm-evaluation-harness: {theirs}")
        targets.at_most("  tasks that differ", differing(score["outcomes"], imported["outcomes"]), 0)
        targets.at_least("  speed-up", theirs.seconds / ours.seconds, 2)


def differing(ours: list[bool], theirs: list[bool]) -> int:
    return sum(a != b for a, b in zip(ours, theirs, strict=True))


def programs(targets: Targets) -> None:
    with scratch() as folder:
        run(folder, [SCRUPLE, "init", "."])
        run(
            folder,
            [SCRUPLE, "quantize", model("HuggingFaceTB/SmolLM2-360M-Instruct"), "--type", "Q8_0", "-o", "m.gguf"],
        )
        for kind, file in (("humaneval", "HumanEval"), ("humaneval-plus", "HumanEvalPlus")):
            run(folder, [SCRUPLE, "battery", "add", kind, DATA / f"{file}.jsonl.gz", "-o", kind])
        # Generating takes minutes and is not what is timed, so the completions are kept.
        if not (kept := ROOT / "target/completions.jsonl").exists():
            score = answer(
                folder, "eval", "m.gguf", "--battery", "humaneval", "--raw", "--max-tokens", "192", "--parallel", "8"
            )
            run(folder, [SCRUPLE, "checkout", score["completions"], "-o", "made.jsonl"])
            shutil.copy(folder / "made.jsonl", kept)
        shutil.copy(kept, folder / "samples.jsonl")
        (folder / "plus.jsonl").write_bytes(gzip.decompress((DATA / "HumanEvalPlus.jsonl.gz").read_bytes()))

        script = (
            "from human_eval.evaluation import evaluate_functional_correctness as judge; judge('samples.jsonl', [1])"
        )
        evalplus: Command = ["HUMANEVAL_OVERRIDE_PATH=plus.jsonl", HARNESSES / "evalplus.evaluate", "humaneval"]
        peers: dict[str, Command] = {
            "humaneval": [PYTHON, "-c", script],
            "humaneval-plus": [*evalplus, "--samples", "samples.jsonl", "--parallel", THREADS],
        }
        for kind, peer in peers.items():
            own = ["eval", "m.gguf", "--from", "samples.jsonl", "--battery", kind]
            ours, theirs = run(folder, [SCRUPLE, *own]), run(folder, confined(folder, *peer))
            if kind == "humaneval":
                expected = [json.loads(line)["passed"] for line in (folder / "samples.jsonl_results.jsonl").open()]
            else:
                print(f"  EvalPlus's first run, which also computes the expected values: {theirs}")
                (results := next(folder.glob("samples*eval_results.json"))).unlink()
                theirs, found = run(folder, confined(folder, *peer)), json.loads(results.read_text())["eval"]
                runs = (found[f"HumanEval/{task}"][0] for task in range(len(found)))
                expected = [one["base_status"] == one["plus_status"] == "pass" for one in runs]
            print(f"{kind}, {sum(expected)} passes: scruple {ours}, its own harness {theirs}")
            targets.at_least("  passes, without which agreement shows little", sum(expected), 10)
            targets.at_most("  tasks that differ", differing(answer(folder, *own)["outcomes"], expected), 0)
            targets.at_least("  speed-up", theirs.seconds / ours.seconds, 2)

        # One endless loop costs both sides its whole time limit, which hides all else.
        problems = map(json.loads, gzip.decompress((DATA / "HumanEval.jsonl.gz").read_bytes()).splitlines())
        right = ({"task_id": problem["task_id"], "completion": problem["canonical_solution"]} for problem in problems)
        (folder / "samples.jsonl").write_text("\n".join(map(json.dumps, right)))
        ours = run(folder, [SCRUPLE, "eval", "m.gguf", "--from", "samples.jsonl", "--battery", "humaneval"])
        theirs = run(folder, confined(folder, *peers["humaneval"]))
        print(f"humaneval, the canonical solutions: scruple {ours}, its own harness {theirs}")
        targets.at_least("  speed-up", theirs.seconds / ours.seconds, 2)


def main() -> None:
    targets, jobs = Targets(), {"lambada": lambada, "programs": programs}
    for name in sys.argv[1:] or jobs:
        jobs[name](targets)
    targets.exit()


if __name__ == "__main__":
    main()
