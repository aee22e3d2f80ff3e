"""Remotes on a real S3 server, and sweeps on a real Ray cluster. Both run where loopback is the only network."""

import filecmp
import json
import shutil
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
from conftest import SCRUPLE, Repo
from services import BUCKET, RAY_URL, S3_URL, SETTINGS, island

RAY = Path(sys.executable).with_name("ray")
WEIGHTS = "model.safetensors"
PLAN = """
merge: {recipe: blend.yml, t: [0.3, 0.6]}
quantize: {type: Q8_0}
rank: {battery: text, against: chat, chunks: 1, context: 64}
resources: {cpus: 1}
"""


@pytest.fixture(scope="module")
def services(tmp_path_factory):
    folder = tmp_path_factory.mktemp("services")
    with island(folder) as found:
        found.start_s3()
        yield found
    shutil.rmtree(folder)


@pytest.fixture
def join(services, tmp_path):
    def join(name, origin=None):
        (tmp_path / name).mkdir()
        member = Repo(tmp_path / name, services.enter(tmp_path / name))
        member.scruple(f"clone {origin.root} . --no-checkout" if origin else "init .")
        if not origin:
            member.scruple(f"remote add origin s3://{BUCKET}/{tmp_path.name}")
        return member

    yield join
    shutil.rmtree(tmp_path)


def kill_when(member, arguments, has_begun):
    with subprocess.Popen([*member.prefix, SCRUPLE, *arguments.split()], stderr=subprocess.DEVNULL) as process:
        while not has_begun():
            assert process.poll() is None, "it ended before it could be killed"
            time.sleep(0.005)
        member.run("pkill", "-KILL", "-x", "scruple")


def test_transfers_resume_after_a_kill_and_move_only_what_is_missing(repo, services, join):
    author = join("author")
    author.scruple(f"import {repo / 'gpt2'} -o gpt2 --no-checkout")
    stored, start = (
        sum(pack.stat().st_size for pack in (author / ".git/scruple/packs").iterdir()),
        services.bytes_moved(),
    )
    # Each byte crosses loopback twice, since the server passes it on to its own volume.
    kill_when(author, "push", lambda: services.bytes_moved() - start > 1.2 * stored)
    assert 0 < author.scruple("push")["bytes"] < 0.9 * stored
    assert author.scruple("push")["bytes"] == 0

    reader = join("reader", author)
    packs = reader / ".git/scruple/packs"
    kill_when(reader, "pull", lambda: sum(pack.stat().st_size for pack in packs.glob("*.pack")) > stored / 5)
    assert reader.scruple("pull")["bytes"] < 0.8 * stored
    reader.scruple("checkout")
    assert filecmp.cmp(reader / "gpt2" / WEIGHTS, repo / "gpt2" / WEIGHTS, shallow=False)
    assert "dummy" not in author.run("git", "log", "-p").stdout


def test_two_push_at_once_and_keys_come_from_a_profile(repo, join, tmp_path):
    members = [join("one"), join("other")]
    for member, order in zip(members, (("base", "chat"), ("chat", "base")), strict=True):
        for name in order:
            member.scruple(f"import {repo / name} -o {name} --no-checkout")
    with ThreadPoolExecutor() as pool:
        list(pool.map(lambda member: member.scruple("push"), members))

    reader = join("reader", members[0])
    settings = "".join(
        f"{name.lower()} = {SETTINGS[name]}\n" for name in ("AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY")
    )
    (tmp_path / "config").write_text(f"[profile team]\n{settings}endpoint_url = {S3_URL}\n")
    reader.prefix += ["env", "-u", "AWS_ACCESS_KEY_ID", "-u", "AWS_SECRET_ACCESS_KEY", "-u", "AWS_ENDPOINT_URL"]
    reader.scruple("checkout chat", AWS_PROFILE="team", AWS_CONFIG_FILE=str(tmp_path / "config"))
    assert filecmp.cmp(reader / "chat" / WEIGHTS, repo / "chat" / WEIGHTS, shallow=False)
    assert members[1].scruple("fsck --remote")["problems"] == []


def test_a_sweep_on_ray_survives_a_dead_worker_and_equals_a_local_one(repo, services, join):
    local = join("local")
    for name in ("base", "chat"):
        local.scruple(f"import {repo / name} -o {name} --no-checkout")
    local.scruple("battery add text -o text")
    (local / "blend.yml").write_text(
        "merge_method: slerp\nbase_model: base\nmodels: [{model: chat}]\nparameters: {t: ${t}}"
    )
    (local / "plan.yml").write_text(PLAN)
    shutil.copytree(local.root, local.root.with_name("driver"))
    driver = Repo(local.root.with_name("driver"), services.enter(local.root.with_name("driver")))

    node = [RAY, "start", "--block", "--object-store-memory=100000000", "--num-cpus=1"]
    services.start("ray.log", [*node, "--node-ip-address=127.0.0.2", "--head", "--disable-usage-stats"])
    services.ask(["curl", "--fail", "--oauth2-bearer", SETTINGS["RAY_AUTH_TOKEN"], f"{RAY_URL}/api/version"])
    joining = ["--node-ip-address=127.0.0.3", "--address=127.0.0.2:6379", "--dashboard-agent-listen-port=52366"]
    services.start("ray.log", [*node, *joining])
    expected = local.scruple("sweep plan.yml")
    services.ask(["sh", "-c", "[ $(pgrep -c -x raylet) = 2 ]"])

    with ThreadPoolExecutor() as pool:
        sweep = pool.submit(
            driver.run, SCRUPLE, "sweep", "plan.yml", "--json", "--ray", RAY_URL, "--worker-program", SCRUPLE
        )
        # Jobs are held until both nodes have one. Then the second node goes, and the jobs with it.
        jobs = f"-f '^{SCRUPLE} job'"
        ending = f"pkill -KILL -n -x raylet && pkill -KILL {jobs}"
        services.ask(["sh", "-c", f"[ $(pkill -STOP -c {jobs}) = 2 ] && {ending}"], pause=0.01)
        done = sweep.result()
    assert "submitted again" in done.stderr
    found = json.loads(done.stdout)
    assert (found["candidates"], found["ledger"]) == (expected["candidates"], expected["ledger"])
    best = found["candidates"][0]["path"]
    assert driver.scruple(f"show {best}")["id"] == local.scruple(f"show {best}")["id"]
    driver.scruple(f"checkout {best}")
    assert driver.scruple(f"sweep plan.yml --ray {RAY_URL}")["ran"] == 0
