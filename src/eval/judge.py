"""Judges generated programs from inside the sandbox: a line of JSON in, a line with the verdict out.

Each program runs in a fork of this process, under the rules and limits of human-eval or EvalPlus.
"""

from __future__ import annotations

import ctypes
import json
import os
import pickle
import platform
import resource
import select
import signal
import struct
import sys
import time
from collections.abc import Callable
from typing import Any, NoReturn

MEMORY_BYTES = 4 << 30
PROGRAM_SECONDS = 3.0
# EvalPlus gives one input this long, or four times what the canonical solution took.
INPUT_SECONDS = 4.0
SUITE_SECONDS = 60.0
# Programs may import these. They are loaded once here, and not in every fork.
COMMON = ("collections", "functools", "hashlib", "itertools", "math", "random", "re", "string", "typing")
# For each processor: its audit number, then clone, clone3, fork, vfork, memfd_create, shmget, msgget,
# semget, socket, socketpair and io_uring_setup. These would start processes or hold memory beyond the limit.
FORBIDDEN = {
    "x86_64": (0xC000003E, (56, 435, 57, 58, 319, 29, 68, 64, 41, 53, 425)),
    "aarch64": (0xC00000B7, (220, 435, 279, 194, 186, 190, 198, 199, 425)),
}
LIBC = ctypes.CDLL(None, use_errno=True)


class Timeout(BaseException):
    pass


class BrokenTask(BaseException):
    pass


def prctl(*arguments: int) -> None:
    if LIBC.prctl(*(ctypes.c_ulong(word) for word in (*arguments, 0, 0, 0, 0)[:5])):
        raise OSError(ctypes.get_errno(), "prctl failed")


def confine() -> None:
    architecture, calls = FORBIDDEN[platform.machine()]
    load, equals, at_least, give = 0x20, 0x15, 0x35, 0x06
    # Every jump that refuses lands on the last step. Numbers from 2**30 on are another ABI's.
    tests = [(at_least, 1 << 30), *((equals, call) for call in calls)]
    steps = [(load, 0, 0, 4), (equals, 0, len(tests) + 2, architecture), (load, 0, 0, 0)]
    steps += [(code, len(tests) - index, 0, value) for index, (code, value) in enumerate(tests)]
    steps += [(give, 0, 0, 0x7FFF0000), (give, 0, 0, 0x00050001)]
    code = ctypes.create_string_buffer(b"".join(struct.pack("HBBI", *step) for step in steps))
    program = ctypes.create_string_buffer(struct.pack("HP", len(steps), ctypes.addressof(code)))
    no_new_privileges, set_seccomp, by_filter = 38, 22, 2
    prctl(no_new_privileges, 1)
    prctl(set_seccomp, by_filter, ctypes.addressof(program))
    for limit, most in ((resource.RLIMIT_AS, MEMORY_BYTES), (resource.RLIMIT_CORE, 0), (resource.RLIMIT_NOFILE, 256)):
        resource.setrlimit(limit, (most, most))


def timed(seconds: float, call: Callable[..., Any], *arguments: Any) -> Any:
    signal.setitimer(signal.ITIMER_REAL, seconds)
    try:
        return call(*arguments)
    finally:
        signal.setitimer(signal.ITIMER_REAL, 0)


def define(source: str, name: str) -> Any:
    names: dict[str, Any] = {}
    exec(source, names)
    return names[name]


def is_close(found: Any, expected: Any, tolerance: float) -> bool:
    if type(found) is not type(expected):
        return False
    if isinstance(expected, (list, tuple)):
        return len(found) == len(expected) and all(
            abs(found[at] - one) <= tolerance + 1e-7 * abs(one) for at, one in enumerate(expected)
        )
    return bool(abs(found - expected) <= tolerance + 1e-7 * abs(expected))


def is_floats(value: Any) -> bool:
    many = isinstance(value, (list, tuple)) and len(value) > 0
    return all(isinstance(one, float) for one in value) if many else isinstance(value, float)


def passes_suite(task: dict[str, Any], completion: str, inputs: list[Any]) -> bool:
    """Expected values are computed as they are needed, since most wrong programs fail early."""
    plus, name = task["plus"], task["entry_point"]
    candidate = timed(SUITE_SECONDS, define, task["prompt"] + completion, name)
    canonical, tolerance, spent = define(task["prompt"] + plus["canonical_solution"], name), plus["atol"], 0.0
    for arguments in inputs:
        copy, start = pickle.loads(pickle.dumps(arguments)), time.perf_counter()
        try:
            expected = canonical(*copy)
        except Exception as error:
            raise BrokenTask from error
        middle = time.perf_counter()
        found = timed(max(INPUT_SECONDS, 4 * (middle - start)), candidate, *arguments)
        spent += time.perf_counter() - middle
        if not tolerance and is_floats(expected):
            tolerance = 1e-6
        # A polynomial has many roots, and any will do.
        if name == "find_zero":
            is_right = abs(sum(factor * found**power for power, factor in enumerate(arguments[0]))) <= tolerance
        else:
            is_right = found == expected or (tolerance and is_close(found, expected, tolerance))
        if not is_right or spent > SUITE_SECONDS:
            return False
    return True


def passes(task: dict[str, Any], completion: str) -> bool:
    if "plus" in task:
        return all(passes_suite(task, completion, task["plus"][suite]) for suite in ("base_input", "plus_input"))
    timed(PROGRAM_SECONDS, exec, f"{task['prompt']}{completion}\n{task['test']}\ncheck({task['entry_point']})", {})
    return True


def run(job: Any, report: int, secret: bytes) -> NoReturn:
    """Only reaching the end writes the secret, so a program that exits early does not pass."""

    def interrupt(*_: object) -> None:
        raise Timeout

    try:
        confine()
        os.write(report, b"+")
        nothing = os.open(os.devnull, os.O_RDWR)
        for stream in range(3):
            os.dup2(nothing, stream)
        signal.signal(signal.SIGALRM, interrupt)
        if job is None or passes(*job):
            os.write(report, secret)
    except BrokenTask:
        os.write(report, secret[::-1])
    finally:
        os._exit(0)


def judge(job: Any) -> str:
    (reader, writer), secret, said = os.pipe(), os.urandom(16), b""
    child = os.fork()
    if child == 0:
        run(job, writer, secret)
    os.close(writer)
    deadline = time.monotonic() + (3 * SUITE_SECONDS if job and "plus" in job[0] else PROGRAM_SECONDS + 1)
    while len(said) <= len(secret) and select.select([reader], [], [], max(0, deadline - time.monotonic()))[0]:
        more = os.read(reader, 64)
        said += more
        if not more:
            break
    os.kill(child, signal.SIGKILL)
    os.waitpid(child, 0)
    os.close(reader)
    if not said.startswith(b"+"):
        return f"system calls cannot be filtered on this {platform.machine()} kernel"
    if said[1:] == secret[::-1]:
        return "its canonical solution fails"
    return "ready" if job is None else "passed" if said[1:] == secret else "failed"


def main() -> None:
    # A program can then neither trace this process nor read its memory, nor interrupt it.
    set_dumpable = 4
    prctl(set_dumpable, 0)
    signal.signal(signal.SIGINT, signal.SIG_DFL)
    for module in COMMON:
        __import__(module)
    untouched = os.stat(".").st_ctime_ns
    for line in sys.stdin:
        verdict = judge(json.loads(line))
        print(verdict + ", untidy" * (os.stat(".").st_ctime_ns != untouched), flush=True)


main()
