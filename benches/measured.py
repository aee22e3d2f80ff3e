"""Measured quantization beside llama-quantize, by llama-perplexity's KLD. Name models to run only those.

DATA is a folder with wikitext-2.test.txt, HumanEval.jsonl.gz, gsm8k.test.jsonl.gz and
lambada_openai.jsonl.gz. LLAMA_PPL and LLAMA_IMATRIX should name programs built for this processor.
Without LLAMA_IMATRIX, the stock build takes the imatrix that `calibrate` exports and nothing is timed.
Results are kept in target/measured, so a second run does only what is missing; delete it to start again.
"""

import gzip
import json
import os
import re
import subprocess
import sys
from pathlib import Path

from harness import ENVIRONMENT, ORACLES, ROOT, SCRUPLE, Command, Targets, model, run

DATA = Path(os.environ["DATA"])
PERPLEXITY = os.environ.get("LLAMA_PPL", ORACLES / "llama/bin/llama-perplexity")
QUANTIZE = ORACLES / "llama/bin/llama-quantize"
# The queue may choose types that only llama-quantize encodes.
ENVIRONMENT["LLAMA_QUANTIZE"] = str(QUANTIZE)
THREADS = str(os.cpu_count())
# For each model: its Hub name, the chunks of each text, and the target for each stock mix.
MODELS = {
    "135M": (
        "HuggingFaceTB/SmolLM2-135M-Instruct",
        8,
        {"Q4_K_M": 0.33, "IQ4_XS": 0.33, "Q3_K_M": 0.65, "Q5_K_M": 0.65},
    ),
    "360M": ("HuggingFaceTB/SmolLM2-360M-Instruct", 8, {"Q4_K_M": 0.33, "IQ4_XS": 0.33}),
    "GPT-2": ("openai-community/gpt2", 8, {"Q3_K_M": 0.65, "Q5_K_M": 0.65}),
    "1.7B": ("HuggingFaceTB/SmolLM2-1.7B-Instruct", 8, {"Q4_K_M": 0.60}),
}
HIGH_EFFORT_TARGETS = {"1.7B": {"Q4_K_M": 0.50}}


def texts() -> dict[str, str]:
    def joined(file: str, *fields: str) -> str:
        with gzip.open(DATA / f"{file}.jsonl.gz", "rt") as lines:
            return "\n\n".join("\n".join(json.loads(line)[field] for field in fields) for line in lines)

    return {
        "WikiText-2": (DATA / "wikitext-2.test.txt").read_text(),
        "code": joined("HumanEval", "prompt", "canonical_solution"),
        "word problems": joined("gsm8k.test", "question", "answer"),
        "fiction": joined("lambada_openai", "text"),
    }


def divergences(folder: Path, build: str, chunks: int) -> dict[str, float]:
    found = {}
    for kind, text in texts().items():
        log, command = folder / f"{build}.{kind}.log", [PERPLEXITY, "-t", THREADS, "--kl-divergence-base", kind, "-m"]
        if not (folder / kind).exists():
            (folder / "text").write_text(text[:100_000])
            run(folder, [*command, "source.gguf", "-f", "text", "--no-escape", "--chunks", str(chunks)])
        if not log.exists():
            log.write_bytes(
                subprocess.check_output([*command, build, "--kl-divergence"], cwd=folder, stderr=subprocess.STDOUT)
            )
        found[kind] = float(re.findall(r"Mean\s+KLD:\s*(\S+)", log.read_text())[0])
    return found


def make(folder: Path, output: str, command: Command) -> float:
    """The seconds that it took, or took the first time."""
    seconds = folder / f"{output}.seconds"
    if not seconds.exists():
        cost = run(folder, command)
        print(f"  {output}: {cost}", flush=True)
        seconds.write_text(str(cost.seconds))
    return float(seconds.read_text())


def measure(targets: Targets, name: str, labels: list[str], is_high: bool) -> None:
    (hub_name, chunks, mixes), folder = MODELS[name], ROOT / "target/measured" / name
    folder.mkdir(parents=True, exist_ok=True)
    run(folder, [SCRUPLE, "init", "."])
    make(folder, "source.gguf", [SCRUPLE, "convert", model(hub_name), "-o", "source.gguf", "--no-verify"])
    effort, length = ("high", ["--chunks", "128"]) if is_high else ("normal", ["--chunks", "64"])
    calibration = f"{effort}-calibration"
    calibrating = make(folder, calibration, [SCRUPLE, "calibrate", "source.gguf", *length, "-o", calibration])
    imatrix, their_start = f"{calibration}/imatrix.gguf", 0.0
    if (program := os.environ.get("LLAMA_IMATRIX")) and not is_high:
        imatrix, text = "imatrix.gguf", ["-f", f"{calibration}/text.txt", "--parse-special", "--no-escape", *length]
        their_start = make(folder, imatrix, [program, "-m", "source.gguf", *text, "-t", THREADS, "-o", imatrix])

    for mix, target in (HIGH_EFFORT_TARGETS.get(name, mixes) if is_high else mixes).items():
        stock = f"{effort}-stock-{mix}.gguf"
        theirs = make(folder, stock, [QUANTIZE, "--imatrix", imatrix, "source.gguf", stock, mix, THREADS])
        baseline = divergences(folder, stock, chunks)
        print(f"{name} {mix}: stock KLD {baseline}", flush=True)
        builds = {
            "measured": (["--calibration", calibration, "--effort", effort], target),
            "unscaled": (["--calibration", calibration, "--effort", effort, "--no-rescale"], None),
            "queue": (["--imatrix", calibration, "--allocator", "queue", "--allow-q3-or-lower", "--free-pins"], None),
            "priced": (["--imatrix", calibration], None),
        }
        for label in labels:
            (options, most), build = builds[label], f"{effort}-{label}-{mix}.gguf"
            goal = ["--size", f"{(folder / stock).stat().st_size}B", "-o", build, "--no-verify"]
            ours = make(folder, build, [SCRUPLE, "quantize", "source.gguf", *goal, *options])
            ratios = {kind: kld / baseline[kind] for kind, kld in divergences(folder, build, chunks).items()}
            print(f"  {label}: " + ", ".join(f"{kind} {ratio:.3f}" for kind, ratio in ratios.items()), flush=True)
            if most:
                targets.at_most(f"  {label}, the worst ratio", max(ratios.values()), most)
            if their_start and label == "measured":
                targets.at_most("  time over llama.cpp's", (calibrating + ours) / (their_start + theirs), 4)


def main() -> None:
    """Other arguments are `high`, and the builds: measured (the default), unscaled, queue or priced."""
    targets, words = Targets(), sys.argv[1:]
    labels = [word for word in words if word not in [*MODELS, "high"]] or ["measured"]
    for name in [word for word in words if word in MODELS] or MODELS:
        measure(targets, name, labels, "high" in words)
    targets.exit()


if __name__ == "__main__":
    main()
