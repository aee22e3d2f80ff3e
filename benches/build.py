"""Convert, quantize and score beside llama.cpp. Name types, or `scoring`, to time only those.

conda-forge's llama.cpp has no AVX, which slows its forward pass. So scoring is timed only against
LLAMA_PPL, which should name a llama-perplexity that was built for this processor.
"""

import os
import shutil
import sys
from pathlib import Path

from harness import ORACLES, PYTHON, ROOT, SCRUPLE, Command, Cost, Targets, copy_model, model, repeat, run, scratch

CHUNKS = "8"
TEXT = ROOT / "src/eval/sample.txt"
THREADS = str(os.cpu_count())
# A plus means "with an imatrix". Without one, the stock encoder does not search for the first five.
TARGETS = dict.fromkeys(["Q8_0", "Q4_0", "Q4_1", "Q5_0", "Q5_1"], 1.5) | {"Q4_K_M+": 10}
TARGETS |= dict.fromkeys(["Q4_0+", "Q4_1+", "Q5_0+", "Q5_1+", "IQ4_NL+", "IQ4_XS+"], 5)
TARGETS |= dict.fromkeys(["Q2_K+", "Q3_K_S+", "Q5_K_S+", "Q6_K+"], 5)


def built(folder: Path, command: Command) -> Cost:
    return repeat(lambda: built_once(folder, command))


def built_once(folder: Path, command: Command) -> Cost:
    """The cost of making `out.gguf`, which is then taken out of the store too."""
    packs = folder / ".git/scruple/packs"
    before = set(packs.iterdir())
    cost = run(folder, command)
    run(folder, ["git", "reset", "-q", "--hard", "inputs"])
    for file in [*(set(packs.iterdir()) - before), folder / "out.gguf"]:
        file.unlink()
    os.sync()
    return cost


def compare(targets: Targets, job: str, ours: Cost, theirs: Cost, target: float = 2) -> None:
    print(f"{job}: llama.cpp {theirs}; scruple {ours}")
    targets.at_least("  speed-up", theirs.seconds / ours.seconds, target)
    targets.at_most("  peak RSS in MiB", ours.peak_mib, 1024)


def building(targets: Targets, kinds: list[str]) -> None:
    with scratch() as folder:
        copy_model(model("HuggingFaceTB/SmolLM2-1.7B-Instruct"), folder / "model")
        run(folder, [SCRUPLE, "init", "."], [SCRUPLE, "commit", "-m", "Add", "model"], ["git", "tag", "inputs"])
        converter = ORACLES / "llama.cpp/convert_hf_to_gguf.py"
        theirs = run(folder, [PYTHON, converter, "model", "--outtype", "bf16", "--outfile", "bf16.gguf"])
        shutil.rmtree(folder / "model")
        os.sync()
        output = ["model", "-o", "out.gguf", "--no-verify"]
        compare(targets, "convert", built(folder, [SCRUPLE, "convert", *output]), theirs, 5)
        run(folder, [ORACLES / "llama/bin/llama-imatrix", "-m", "bf16.gguf", "-f", TEXT, "-c", "32", "--chunks", "1"])
        run(folder, [SCRUPLE, "commit", "-m", "Add", "imatrix.gguf"], ["git", "tag", "--force", "inputs"])
        for kind in kinds:
            name, imatrix = kind.rstrip("+"), ["--imatrix", "imatrix.gguf"] * kind.endswith("+")
            stock: Command = [ORACLES / "llama/bin/llama-quantize", *imatrix, "bf16.gguf", "out.gguf", name, THREADS]
            ours = built(folder, [SCRUPLE, "quantize", *output, *imatrix, "--type", name])
            compare(targets, kind, ours, built_once(folder, stock), TARGETS[kind])


def scoring(targets: Targets, perplexity: str) -> None:
    with scratch() as folder:
        (folder / "text").write_text(8 * TEXT.read_text())
        source = model("HuggingFaceTB/SmolLM2-135M")
        run(
            folder,
            [SCRUPLE, "init", "."],
            [SCRUPLE, "convert", source, "-o", "bf16.gguf"],
            [SCRUPLE, "quantize", "bf16.gguf", "--type", "Q4_0", "-o", "q4.gguf"],
            [SCRUPLE, "battery", "add", "text", "text", "-o", "battery"],
        )
        own: Command = [SCRUPLE, "eval", "q4.gguf", "--battery", "battery", "--chunks", CHUNKS, "--rerun"]
        stock: Command = [perplexity, "-f", "text", "--chunks", CHUNKS, "-t", THREADS, "-m"]
        compare(targets, "PPL", run(folder, [*own, "--no-kld"]), run(folder, [*stock, "q4.gguf"]))
        saved = ["--kl-divergence-base", "logits"]
        theirs = run(folder, [*stock, "bf16.gguf", *saved], [*stock, "q4.gguf", *saved, "--kl-divergence"])
        compare(targets, "KLD", run(folder, [*own, "--against", "bf16.gguf"]), theirs)


def main() -> None:
    targets = Targets()
    if sys.argv[1:] != ["scoring"]:
        building(targets, sys.argv[1:] or list(TARGETS))
    if perplexity := os.environ.get("LLAMA_PPL"):
        scoring(targets, perplexity)
    targets.exit()


if __name__ == "__main__":
    main()
