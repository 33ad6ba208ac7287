"""What every check has: a folder, the programs, and the losses of one rank to compare with."""

import contextlib
import json
import math
import os
import re
import shutil
import signal
import subprocess
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path

from machines import Machines, Process, Unavailable, eventually, expect, read_if_there

ROOT = Path(__file__).resolve().parents[2]
MODEL = (
    f"--data {ROOT}/tests/fixtures/gpt2/text.txt --layers 1 --heads 2 --width 16 --context 8 "
    "--batch 7 --dropout 0.1 --steps 4 --warmup 2 --val-fraction 0.01 --sample 0 --threads 1 "
    "--timeout 120"
)
# For a run that a check stops. Its steps sleep, so that there are few of them.
ENDLESS = "--steps 1000000 --link-latency 0.01"


@dataclass
class Trial:
    machines: Machines
    folder: Path
    build: Path
    torchrun: str
    processes: list[Process] = field(default_factory=list)

    def program(self, name: str) -> str:
        """One of the build's by its path there, or one on the PATH."""
        found = shutil.which(self.build / name if "/" in name else name)
        if found is None:
            raise Unavailable(f"there is no {name}")
        return str(found)

    def trainer(self, build: str = "bin", log: str = "log", device: str = "--device cpu") -> str:
        return f"{self.program(f'{build}/train_gpt')} {MODEL} {device} --log {log}"

    def start(self, command: str, node: str = "", stdin: int = subprocess.DEVNULL) -> Process:
        line = self.machines.on(node, command) if node else command
        self.processes.append(Process(line, self.folder, stdin))
        return self.processes[-1]

    def run(self, command: str) -> str:
        return self.start(command).succeed()

    def losses(self, log: str = "log") -> list[tuple[int, float]]:
        """By step. The validation at the end counts as step 0."""
        lines = map(json.loads, read_if_there(self.folder / log).split("\n")[:-1])
        return [(line.get("step", 0), line.get("loss", line.get("val_loss"))) for line in lines]

    def await_step(self, output: Callable[[], str], text: str) -> None:
        """Until a job has printed `text`, and has trained since."""
        eventually(lambda: re.search(text, output(), re.DOTALL), f"'{text}'")
        before = len(self.losses())
        eventually(lambda: len(self.losses()) > before + 1, f"a step after '{text}'")

    def expect_one_ranks_losses(self, flags: str = "", log: str = "log") -> None:
        actual = self.losses(log)
        expect(len(actual) > 1, f"{log} holds no training")
        stopped = actual[-1][0]
        if stopped:
            flags += f" --steps 1000000 --stop-after {stopped}"
        self.run(f"{self.trainer(log='alone')} {flags}")
        expected = self.losses("alone")[: stopped or None]
        expect([step for step, _ in actual] == [step for step, _ in expected], "the steps differ")
        for (step, loss), (_, right) in zip(actual, expected, strict=True):
            expect(math.isclose(loss, right, rel_tol=1e-4), f"step {step}: {loss}, not {right}")
        (self.folder / log).unlink()

    def expect_job(self, output: str, ranks: str) -> None:
        """One job has trained, on ranks such as "4 ranks (gloo)", as one rank does."""
        expect(
            re.findall(r"parameters; \w+ on (.*?\))", output) == [ranks], f"not one job of {ranks}"
        )
        self.expect_one_ranks_losses()

    def train(self, command: str, ranks: str) -> str:
        output = self.run(command)
        self.expect_job(output, ranks)
        return output

    def clean_up(self) -> None:
        for process in self.processes:
            kill(process.family())


def kill(processes: list[int]) -> None:
    for process in processes:
        with contextlib.suppress(ProcessLookupError):
            os.kill(process, signal.SIGKILL)


def trainers_of(job: Process) -> list[int]:
    return [
        one for one in job.family() if read_if_there(Path(f"/proc/{one}/comm")) == "train_gpt\n"
    ]


@dataclass
class Check:
    run: Callable[[Trial], None]
    quick: bool
    needs_slurm: bool


CHECKS: list[Check] = []


def check(quick: bool = False, slurm: bool = False) -> Callable[[Callable[[Trial], None]], None]:
    return lambda function: CHECKS.append(Check(function, quick, slurm))
