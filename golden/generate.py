"""Writes the golden references, from mergekit, transformers, gguf and NumPy. Version 1.

It shares no code with scruple and never runs it. Run it by hand, and review what changes as you
would review code:

    tests/oracles/install && target/oracles/venv/bin/python golden/generate.py
"""

import hashlib
import importlib.metadata
import json
import shutil
from pathlib import Path

import blocks
import forward
import merges

VERSION = 1
GOLDEN = Path(__file__).resolve().parent


def main() -> None:
    parts = {"merges": merges.write, "forward": forward.write, "blocks": blocks.write}
    for name, write in parts.items():
        shutil.rmtree(GOLDEN / name, ignore_errors=True)
        (GOLDEN / name).mkdir()
        write(GOLDEN / name)

    tools = {tool: importlib.metadata.version(tool) for tool in ("mergekit", "transformers", "torch", "gguf", "numpy")}
    made_by = {"generator": VERSION, "command": "python golden/generate.py", "tools": tools}
    (GOLDEN / "made-by.json").write_text(json.dumps(made_by, indent=2) + "\n")
    files = sorted(file for name in parts for file in (GOLDEN / name).rglob("*") if file.is_file())
    sums = (f"{hashlib.sha256(file.read_bytes()).hexdigest()}  {file.relative_to(GOLDEN)}\n" for file in files)
    (GOLDEN / "SHA256SUMS").write_text("".join(sums))


if __name__ == "__main__":
    main()
