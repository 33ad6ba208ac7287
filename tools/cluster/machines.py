"""A login machine and three nodes on one switch, each with its own network, name and /etc/hosts."""

import os
import shlex
import subprocess
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

PATIENCE_SECONDS = 180
SUBNET = "10.77.0.0/24"
# Slurm writes these nodes as gpu[01-02,07].
ADDRESSES = {"gpu01": "10.77.0.1", "gpu02": "10.77.0.2", "gpu07": "10.77.0.7", "login": "10.77.0.9"}
NODES = [name for name in ADDRESSES if name != "login"]


class Failure(Exception):
    """The product did not do as it should."""


class Unavailable(Exception):
    """A check cannot start on this machine."""


def expect(holds: bool, what: str) -> None:
    if not holds:
        raise Failure(what)


def eventually(holds: Callable[[], object], what: str, seconds: float = PATIENCE_SECONDS) -> None:
    deadline = time.monotonic() + seconds
    while not holds():
        expect(time.monotonic() < deadline, f"waited in vain for {what}")
        time.sleep(0.1)


def set_up(command: str) -> None:
    done = subprocess.run(command, shell=True, capture_output=True, text=True, check=False)
    if done.returncode != 0:
        raise Unavailable(f"{command}: {done.stderr.strip()}")


class Process:
    """A shell command that runs beside the check."""

    def __init__(self, command: str, folder: Path, stdin: int = subprocess.DEVNULL):
        self.command = command
        descriptor, name = tempfile.mkstemp(suffix=".out", dir=folder)
        self.path = Path(name)
        self.process = subprocess.Popen(
            ["bash", "-c", command], stdin=stdin, stdout=descriptor, stderr=descriptor, cwd=folder
        )
        os.close(descriptor)

    def output(self) -> str:
        return self.path.read_text(errors="replace")

    def wait(self) -> int:
        eventually(lambda: self.process.poll() is not None, f"the end of {self.command}")
        return self.process.returncode

    def succeed(self) -> str:
        expect(self.wait() == 0, f"status {self.process.returncode} from {self.command}")
        return self.output()

    def family(self) -> list[int]:
        """The process and its descendants, parents first."""
        found = [self.process.pid] if self.process.poll() is None else []
        for parent in found:
            for children in Path(f"/proc/{parent}/task").glob("*/children"):
                found += map(int, read_if_there(children).split())
        return found


def read_if_there(path: Path) -> str:
    try:
        return path.read_text(errors="replace")
    except OSError:
        return ""


class Machines:
    """The calling process becomes the login machine, so it must have namespaces of its own."""

    def __init__(self, folder: Path):
        self.folder = folder
        self.holders: dict[str, int] = {}
        for name in ADDRESSES:
            self.publish_names(name)
        set_up(f"{self.identity('login')} && mount -t tmpfs none /dev/shm")
        set_up("ip link add name eth0 type bridge")
        set_up(self.connection("login"))
        for name in NODES:
            self.add_node(name)

    def publish_names(self, machine: str, without: str = "") -> None:
        """As on Debian, a node takes its own name for 127.0.1.1."""
        known = {**ADDRESSES, "localhost": "127.0.0.1"}
        if machine in NODES:
            known[machine] = "127.0.1.1"
        lines = [f"{address} {name}\n" for name, address in known.items() if name != without]
        (self.folder / f"{machine}.hosts").write_text("".join(lines))

    def on(self, node: str, command: str) -> str:
        """A shell command that runs `command` on that node."""
        enter = f"nsenter --net --uts --mount --wd=. --target {self.holders[node]}"
        return f"{enter} bash -c {shlex.quote(command)}"

    def identity(self, name: str) -> str:
        hosts = f"mount --bind {self.folder}/{name}.hosts /etc/hosts"
        return f"hostname {name} && {hosts} && mount -t sysfs none /sys"

    def connection(self, name: str) -> str:
        address = f"ip address add {ADDRESSES[name]}/24 dev eth0"
        return f"{address} && ip link set eth0 up && ip link set lo up"

    def add_node(self, name: str) -> None:
        holder = Process(
            "exec unshare --net --uts --mount sh -c 'echo; exec sleep inf'", self.folder
        )
        eventually(holder.output, f"the namespaces of {name}")
        self.holders[name] = holder.process.pid
        set_up(f"ip link add name {name} type veth peer name eth0 netns {holder.process.pid}")
        set_up(f"ip link set {name} master eth0 up")
        set_up(self.on(name, f"{self.identity(name)} && {self.connection(name)}"))
