"""Runs a lesson's program in a process of its own, so that its crash or deadlock ends only that."""

import mmap
import os
import signal
import subprocess
import tempfile
import time
from pathlib import Path

from lessons import Lesson

# An endless loop must not fill the student's memory or disk. The library reserves far more
# addresses than it uses, so the limit on memory is watched here and not left to the system.
MOST_GIGABYTES = 2
LIMITS = ["prlimit", f"--fsize={16 << 20}", "--core=0"]
ENDS_WITH_GRADER = ["setpriv", "--pdeathsig=TERM"]


def watch(process: subprocess.Popen[bytes], seconds: float) -> list[str]:
    """Waits for the process, and says how it ended if that was not by exiting."""
    deadline = time.monotonic() + seconds
    while (status := process.poll()) is None:
        if time.monotonic() > deadline:
            return [f"it was stopped after {seconds:g} seconds: a deadlock, or an endless loop?"]
        pages = int(Path(f"/proc/{process.pid}/statm").read_text().split()[1])
        if pages * mmap.PAGESIZE > MOST_GIGABYTES * 1e9:
            return [f"it was stopped for using more than {MOST_GIGABYTES} GB of memory"]
        time.sleep(0.02)
    if status == -signal.SIGXFSZ:
        return ["it was stopped for printing too much"]
    return [f"it crashed: {signal.strsignal(-status)}"] if status < 0 else []


def run_lesson(lesson: Lesson, argument: str, seconds: float) -> tuple[int, list[str]]:
    """Returns the program's exit status and the lines that it printed."""
    program = lesson.folder.parent / f"build/bin/lesson_{lesson.name}"
    command = [*ENDS_WITH_GRADER, *LIMITS, str(program), argument]
    # Idle threads sleep, so that problems that run side by side do not spin against each other.
    environment = os.environ | {"OMP_WAIT_POLICY": "passive"}
    with tempfile.TemporaryFile("w+", errors="replace") as output:
        process = subprocess.Popen(
            command, stdin=subprocess.DEVNULL, stdout=output, stderr=output, env=environment
        )
        try:
            ending = watch(process, seconds)
        finally:
            process.kill()
        status = process.wait()
        output.seek(0)
        return status, output.read().splitlines() + ending
