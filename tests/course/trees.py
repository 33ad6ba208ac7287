"""What the course's tests share: a students' tree, written and graded as a user would."""

import json
import subprocess
import sys
from pathlib import Path
from typing import Any

PROJECT = Path(__file__).resolve().parent.parent.parent
WRITER = [sys.executable, "-B", str(PROJECT / "samples/lessons/grading/write_tree.py")]

failures: list[str] = []


def expect(holds: bool, complaint: str) -> None:
    """The test goes on after a failure, since building the tree again would take a while."""
    if not holds:
        failures.append(complaint)
        print(f"FAILED: {complaint}", flush=True)


class Tree:
    def __init__(self, root: Path, build: Path, *flags: str) -> None:
        subprocess.check_output([*WRITER, str(root), "--build", str(build), *flags])
        self.root = root
        self.lessons = sorted(folder.name for folder in root.glob("[0-9][0-9]_*"))

    def answer(self, lesson: str) -> Path:
        return self.root / lesson / f"{lesson[3:]}.cpp"

    def program(self, lesson: str) -> Path:
        return self.root / f"build/bin/lesson_{lesson}"

    def run(self, *arguments: str) -> subprocess.CompletedProcess[str]:
        command = [str(self.root / "grade"), *arguments]
        return subprocess.run(command, cwd="/", capture_output=True, text=True, check=False)

    def grade(self, *arguments: str) -> dict[str, Any]:
        graded = self.run(*arguments, "--json")
        if graded.stderr:
            sys.exit(graded.stderr)
        report: dict[str, Any] = json.loads(graded.stdout.splitlines()[-1])
        expect((graded.returncode == 0) == (report["score"] == report["total"]), "a wrong status")
        return report
