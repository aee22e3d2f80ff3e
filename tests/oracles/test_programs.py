"""Generated code: the sandbox, verdicts against human-eval's, and a real llama-server."""

import json
import socket
import subprocess
import time

import pytest
from conftest import LLAMA, ROOT
from human_eval.data import HUMAN_EVAL, read_problems
from human_eval.execution import check_correctness

PROGRAMS = {"SCRUPLE_BWRAP": str(ROOT / "target/oracles/tools/bin/bwrap"), "LLAMA_SERVER": str(LLAMA / "llama-server")}
PROBLEMS = read_problems()


@pytest.fixture(scope="module", autouse=True)
def battery(repo):
    repo.scruple(f"battery add humaneval {HUMAN_EVAL} -o humaneval")
    repo.scruple("quantize chat --type Q8_0 -o served.gguf")


def judge(repo, completions, battery="humaneval"):
    lines = (json.dumps({"task_id": task, "completion": completion}) for task, completion in completions)
    (repo / "completions.jsonl").write_text("\n".join(lines))
    return repo.scruple(f"eval base --from completions.jsonl --battery {battery}", **PROGRAMS)["outcomes"]


def test_every_canonical_solution_passes(repo):
    assert judge(repo, [(task, problem["canonical_solution"]) for task, problem in PROBLEMS.items()]) == [True] * 164


def test_verdicts_on_altered_solutions_are_those_of_human_eval(repo):
    altered = [
        (task, problem["canonical_solution"].replace("<", "<=", 1).replace(" + ", " - ", 1).replace("min(", "max("))
        for task, problem in list(PROBLEMS.items())[:24]
    ]
    expected = [check_correctness(PROBLEMS[task], completion, 3.0)["passed"] for task, completion in altered]
    assert judge(repo, altered) == expected and 3 < sum(expected) < 21


def test_a_program_reaches_nothing_and_is_bounded(repo, tmp_path):
    task = {"task_id": "t", "prompt": "import os, socket, sys\n", "entry_point": "len", "test": "def check(_): pass"}
    (repo / "probe.jsonl").write_text(json.dumps(task))
    repo.scruple("battery add humaneval probe.jsonl -o probe")
    (tmp_path / "private").write_text("mine")
    with socket.create_server(("127.0.0.1", 0)) as listener:
        programs = {
            "open('note', 'w').write('x')": True,
            "assert not os.listdir('.') and 'HOME' not in os.environ": True,
            f"open('{tmp_path}/private').read()": False,
            f"open('{tmp_path}/new', 'w')": False,
            f"open('{repo / 'probe.jsonl'}').read()": False,
            f"socket.create_connection({listener.getsockname()})": False,
            "os.fork()": False,
            "bytearray(8 << 30)": False,
            "open('big', 'wb').write(bytes(100 << 20))": False,
            "while True: pass": False,
            "sys.exit(0)": False,
            "os._exit(0)": False,
            "print('passed', flush=True); assert False": False,
        }
        outcomes = judge(repo, [("t", program) for program in programs], "probe")
    assert dict(zip(programs, outcomes, strict=True)) == programs
    assert not (tmp_path / "new").exists()


def test_a_server_is_started_and_stopped_and_its_answers_are_judged_again(repo):
    score = repo.scruple("eval served.gguf --battery humaneval --limit 3 --raw --max-tokens 48", **PROGRAMS)
    assert (score["n"], score["identity"], score["draw"]) == (3, "verified", False)
    repo.run("pgrep", "-f", str(repo / "served.gguf"), codes=(1,))
    repo.scruple(f"checkout {score['completions']} -o answers.jsonl")
    answers = [json.loads(line) for line in (repo / "answers.jsonl").read_text().splitlines()]
    assert all(answer["completion"].startswith("    ") for answer in answers)
    assert score["outcomes"] == [
        check_correctness(PROBLEMS[it["task_id"]], it["completion"], 3.0)["passed"] for it in answers
    ]

    inputs = [[[1.0, 2.0], 0.5]], [["()"]], [[1.5]]
    harder = (
        problem | {"base_input": given, "plus_input": given}
        for problem, given in zip(PROBLEMS.values(), inputs, strict=False)
    )
    (repo / "plus.jsonl").write_text("\n".join(map(json.dumps, harder)))
    repo.scruple("battery add humaneval-plus plus.jsonl -o plus")
    strict = repo.scruple("eval served.gguf --battery plus", **PROGRAMS | {"LLAMA_SERVER": "false"})
    assert strict["completions"] == score["completions"]


def test_a_running_server_is_checked_and_gives_first_tokens(repo):
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    (repo / "quiz.csv").write_text("question,A,B,answer\nWhich is a colour?,blue,table,A\n")
    repo.scruple("battery add choice quiz.csv -o quiz")
    command = [LLAMA / "llama-server", "-m", repo / "served.gguf", "--port", str(port), "-c", "256", "--offline"]
    with subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL) as server:
        try:
            options, deadline = f"--battery quiz --server http://127.0.0.1:{port}/v1", time.monotonic() + 60
            while "error" in (score := repo.scruple(f"eval served.gguf {options}", codes=(0, 4))):
                assert time.monotonic() < deadline, score
            assert (score["identity"], score["empty"]) == ("verified", 0)
            repo.scruple("quantize chat --type Q4_0 -o unserved.gguf --no-verify")
            assert "not serving" in repo.scruple(f"eval unserved.gguf {options}", codes=(2,))["error"]
        finally:
            server.kill()


def test_a_duel_stops_early_on_a_collapse(repo):
    (repo / "stump.yml").write_text(
        "merge_method: passthrough\nslices: [{sources: [{model: base, layer_range: [0, 1]}]}]"
    )
    repo.scruple("merge stump.yml -o stump --no-verify")
    duel = repo.scruple("duel base stump --run tasks")
    assert (duel["verdict"], duel["stopped_early"]) == ("a_better", True)
