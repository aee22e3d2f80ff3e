"""What the benchmarks share: timing whole processes, scratch repositories and targets."""

import os
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
ORACLES = ROOT / "target" / "oracles"
SCRUPLE = Path(os.environ.get("SCRUPLE", ROOT / "target" / "release" / "scruple"))
PYTHON = ORACLES / "venv" / "bin" / "python"
RUNS = int(os.environ.get("RUNS", "3"))
MIB = 1 << 20

ENVIRONMENT = os.environ | {
    "DVC_NO_ANALYTICS": "1",
    "GIT_CONFIG_GLOBAL": os.devnull,
    "GIT_AUTHOR_NAME": "benchmark",
    "GIT_AUTHOR_EMAIL": "benchmark@example.invalid",
    "GIT_COMMITTER_NAME": "benchmark",
    "GIT_COMMITTER_EMAIL": "benchmark@example.invalid",
}

Command = Sequence[str | Path]


@dataclass(frozen=True)
class Cost:
    seconds: float
    peak_mib: float

    def __str__(self) -> str:
        return f"{self.seconds:.2f} s, {self.peak_mib:.0f} MiB"


def run(folder: Path, *commands: Command, allowed: Sequence[int] = (0,)) -> Cost:
    """Runs commands one after another: their total wall time and their highest peak RSS.

    Linux starts a child's peak at its parent's, so this process must never hold a model itself.
    """
    seconds = peak = 0.0
    for command in commands:
        with tempfile.TemporaryFile() as log:
            start = time.perf_counter()
            process = subprocess.Popen(command, cwd=folder, env=ENVIRONMENT, stdout=log, stderr=log)
            _, status, usage = os.wait4(process.pid, 0)
            seconds += time.perf_counter() - start
            process.returncode = os.waitstatus_to_exitcode(status)
            if process.returncode not in allowed:
                log.seek(0)
                sys.exit(f"{command} exited with {process.returncode}:\n{log.read().decode()[-3000:]}")
        peak = max(peak, usage.ru_maxrss / 1024)
    return Cost(seconds, peak)


def median(costs: Sequence[Cost]) -> Cost:
    return Cost(statistics.median(cost.seconds for cost in costs), max(cost.peak_mib for cost in costs))


def repeat(measure: Callable[[], Cost], runs: int = RUNS) -> Cost:
    return median([measure() for _ in range(runs)])


@contextmanager
def scratch() -> Iterator[Path]:
    """A folder on the project's own disk, since the system's temporary one may be in memory."""
    with tempfile.TemporaryDirectory(dir=ROOT / "target", prefix="bench-") as folder:
        yield Path(folder)


def model(name: str) -> Path:
    """A Hub model's folder in the cache, downloaded if need be."""
    script = (
        "import sys, huggingface_hub as hub;"
        "print(hub.snapshot_download(sys.argv[1], allow_patterns=['*.json', '*.txt', 'model*.safetensors'],"
        " ignore_patterns=['*/*']))"
    )
    return Path(subprocess.check_output([PYTHON, "-c", script, name], text=True, stderr=subprocess.DEVNULL).strip())


def copy_model(source: Path, destination: Path) -> None:
    """Leaves the copy in the page cache and nothing waiting to be written."""
    shutil.copytree(source, destination)
    os.sync()


def size_of(folder: Path) -> int:
    return sum(file.stat().st_size for file in folder.rglob("*") if file.is_file())


class Targets:
    """Prints each figure against its target, and makes the exit status say whether all were met."""

    def __init__(self) -> None:
        self.missed = 0

    def at_least(self, name: str, figure: float, target: float) -> None:
        self._report(name, figure, f"at least {target:g}", figure >= target)

    def at_most(self, name: str, figure: float, target: float) -> None:
        self._report(name, figure, f"at most {target:g}", figure <= target)

    def _report(self, name: str, figure: float, target: str, is_met: bool) -> None:
        self.missed += not is_met
        print(f"{'met   ' if is_met else 'MISSED'}  {name}: {figure:.4g} ({target})", flush=True)

    def exit(self) -> None:
        sys.exit(1 if self.missed else 0)
