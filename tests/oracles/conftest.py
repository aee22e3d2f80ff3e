"""A scruple repository with real models in it, and the programs to compare with."""

import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import gguf
import numpy as np
import pytest

ROOT = Path(__file__).resolve().parents[2]
LLAMA = ROOT / "target/oracles/llama/bin"
CONVERTER = ROOT / "target/oracles/llama.cpp/convert_hf_to_gguf.py"
SCRUPLE = ROOT / "target/release/scruple"
sys.path[:0] = [str(ROOT / "golden"), str(ROOT / "benches")]

CONVERT_EACH = """
import json, os, runpy, sys
sys.path.insert(0, os.path.dirname(sys.argv[1]))
main = runpy.run_path(sys.argv[1])["main"]
for sys.argv[1:] in json.loads(sys.argv[2]):
    main()
"""
IDENTITY = {
    f"GIT_{role}_{field}": value
    for role in ("AUTHOR", "COMMITTER")
    for field, value in (("NAME", "test"), ("EMAIL", "test@example.invalid"))
}


class Reader(gguf.GGUFReader):
    """The stock reader, for little-endian files. Its own slicing takes seconds over a vocabulary."""

    def _get(self, offset, dtype, count=1, override_order=None):
        return np.frombuffer(self.data, dtype, int(count), offset)


class Repo:
    def __init__(self, root, prefix=()):
        """`prefix` goes before every command."""
        self.root, self.prefix = root, list(prefix)

    def __truediv__(self, path):
        return self.root / path

    def run(self, *command, codes=(0,), **environment):
        environment = os.environ | IDENTITY | {"GIT_CONFIG_GLOBAL": os.devnull} | environment
        done = subprocess.run(
            [str(word) for word in (*self.prefix, *command)],
            cwd=self.root,
            env=environment,
            capture_output=True,
            errors="replace",
        )
        assert done.returncode in codes, done.stdout[-3000:] + done.stderr[-3000:]
        return done

    def scruple(self, arguments, *more, **options):
        return json.loads(self.run(SCRUPLE, *arguments.split(), *more, "--json", **options).stdout)

    def llama(self, program, arguments, *more):
        done = self.run(LLAMA / f"llama-{program}", *arguments.split(), *more)
        return done.stdout + done.stderr

    def convert_with_llama(self, *jobs):
        """Each job is a model, an output, a type and any other arguments. They share one slow start."""
        lines = [[model, "--outfile", output, "--outtype", dtype, *more] for model, output, dtype, *more in jobs]
        self.run(sys.executable, "-c", CONVERT_EACH, CONVERTER, json.dumps(lines, default=str))

    def check_forward(self, cases):
        """Runs the Rust test that compares logits, on a folder of cases."""
        build = ["--manifest-path", ROOT / "Cargo.toml", "--config", ROOT / "tests/release-dependencies.toml"]
        command = ["cargo", "test", "--locked", "--release", *build, "--test", "it", "logits_match"]
        done = self.run(*command, "--", "--nocapture", SCRUPLE_FORWARD_CASES=str(cases))
        figures = [line for line in done.stdout.splitlines() if "off by" in line]
        assert len(figures) == len(list(cases.glob("*.safetensors")))
        print(*figures, sep="\n")


@pytest.fixture(scope="session")
def repo(tmp_path_factory):
    repo = Repo(tmp_path_factory.mktemp("repo"))
    repo.scruple("init .")
    repo.scruple("import hf://HuggingFaceTB/SmolLM2-135M -o base")
    repo.scruple("import hf://HuggingFaceTB/SmolLM2-135M-Instruct -o chat --parent base")
    repo.scruple("import hf://openai-community/gpt2 -o gpt2")
    repo.scruple("battery add text -o text")
    repo.scruple("battery add lambada -o tasks")
    yield repo
    shutil.rmtree(repo.root)
