"""An S3 server and a Ray cluster, in namespaces where loopback is the only network.

Left to their defaults, both would contact outside hosts. Everything inside ends with the namespace.
"""

import subprocess
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from harness import ENVIRONMENT, ORACLES, Command

S3_URL = "http://127.0.0.1:8333"
RAY_URL = "http://127.0.0.1:8265"
BUCKET = "models"
SETTINGS = {
    "AWS_ACCESS_KEY_ID": "dummy",
    "AWS_SECRET_ACCESS_KEY": "dummy-secret",
    "AWS_ENDPOINT_URL": S3_URL,
    "AWS_REGION": "us-east-1",
    "AWS_EC2_METADATA_DISABLED": "true",
    "RAY_AUTH_TOKEN": "dummy-token",
    "RAY_USAGE_STATS_ENABLED": "0",
    "no_proxy": "127.0.0.1,localhost",
}
# Brings loopback up, reaps orphans, and lasts until its input closes.
FIRST_PROCESS = """
import fcntl, signal, socket, struct, sys
signal.signal(signal.SIGCHLD, signal.SIG_IGN)
fcntl.ioctl(socket.socket(), 0x8914, struct.pack('16sH22x', b'lo', 0x41))
print(flush=True)
sys.stdin.read()
"""


class Island:
    def __init__(self, pid: int, folder: Path) -> None:
        self.pid, self.folder = pid, folder

    def enter(self, folder: Path) -> list[str]:
        """The words that run a command inside, in this folder."""
        spaces = [
            f"--{name}=/proc/{self.pid}/ns/{file}"
            for name, file in (("user", "user"), ("net", "net"), ("mount", "mnt"), ("pid", "pid_for_children"))
        ]
        settings = [f"{name}={value}" for name, value in SETTINGS.items()]
        return ["nsenter", *spaces, "--preserve-credentials", "env", "-C", str(folder), *settings]

    def start(self, log: str, command: Command) -> None:
        with (self.folder / log).open("ab") as output:
            subprocess.Popen([*self.enter(self.folder), *command], env=ENVIRONMENT, stdout=output, stderr=output)

    def ask(self, command: Command, pause: float = 0.2) -> str:
        """Repeats a command until it succeeds, and gives its output."""
        deadline = time.monotonic() + 60
        while (done := subprocess.run([*self.enter(self.folder), *command], capture_output=True, text=True)).returncode:
            if time.monotonic() > deadline:
                raise TimeoutError(f"{command}: {done.stderr}")
            time.sleep(pause)
        return done.stdout

    def bytes_moved(self) -> int:
        """All the traffic so far, including the server's own."""
        lines = Path(f"/proc/{self.pid}/net/dev").read_text().splitlines()
        return next(int(line.split()[1]) for line in lines if line.split()[0] == "lo:")

    def start_s3(self) -> None:
        (self.folder / "s3").mkdir(exist_ok=True)
        options = [
            "-dir=s3",
            "-ip=127.0.0.1",
            "-volume.max=200",
            "-master.volumeSizeLimitMB=1024",
            "-master.telemetry=false",
        ]
        self.start("s3.log", [ORACLES / "tools/bin/weed", "server", "-s3", *options])
        signed = [
            "--aws-sigv4",
            "aws:amz:us-east-1:s3",
            "--user",
            "dummy:dummy-secret",
            "-H",
            "x-amz-content-sha256: UNSIGNED-PAYLOAD",
        ]
        put = ["curl", "--silent", "--show-error", *signed, "-X", "PUT"]
        self.ask([*put, f"{S3_URL}/{BUCKET}"])
        # A small object is kept inline. Only a large one waits until the volumes are ready.
        (self.folder / "ready").write_bytes(bytes(20 << 20))
        self.ask([*put, "--fail", "--upload-file", "ready", f"{S3_URL}/{BUCKET}/ready"])


@contextmanager
def island(folder: Path) -> Iterator[Island]:
    command = ["unshare", "--user", "--map-root-user", "--net", "--pid", "--kill-child", "--mount-proc"]
    with subprocess.Popen(
        [*command, sys.executable, "-c", FIRST_PROCESS], stdin=subprocess.PIPE, stdout=subprocess.PIPE
    ) as holder:
        if not holder.stdout or not holder.stdout.readline():
            raise OSError("unprivileged user namespaces are needed")
        yield Island(holder.pid, folder)
