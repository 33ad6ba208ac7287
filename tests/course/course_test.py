#!/usr/bin/env python3
"""A blank tree scores 0, the solved one full marks, and every wrong answer loses its problem."""

import argparse
import itertools
import re
import shutil
import subprocess
import sys
import tempfile
import tomllib
from pathlib import Path
from typing import Any

from trees import PROJECT, Tree, expect, failures


def check_blank(tree: Tree) -> None:
    report = tree.grade()
    expect(report["score"] == 0 < report["total"], f"the blank tree has {report['score']} points")
    for test in report["tests"]:
        expect("not written yet" in test["output"], f"blank {test['name']}: {test['output']}")


def check_solved(tree: Tree) -> None:
    report = tree.grade()
    for test in report["tests"]:
        expect(test["status"] == "passed", f"solved {test['name']}: {test['output']}")
    for lesson in tree.lessons:
        graded = {test["name"] for test in report["tests"] if test["name"].startswith(lesson)}
        listed = subprocess.check_output([tree.program(lesson), "--list"], text=True).split()
        expect(
            graded == {f"{lesson}:{name}" for name in listed},
            f"{lesson}/checks.cpp checks {listed}, but its problems.toml has other names",
        )


def edited(text: str, edits: list[list[str]]) -> str:
    """Any white space matches any other, so that formatting a solution breaks no wrong answer."""
    for old, new in edits:
        parts = re.split(r"\s+".join(map(re.escape, old.split())), text)
        expect(len(parts) == 2, f"{old!r} is in its solution {len(parts) - 1} times")
        text = new.join(parts)
    return text


def check_wrong_answers(tree: Tree, solved: Tree) -> int:
    answers: list[list[tuple[str, dict[str, Any]]]] = []
    for lesson in tree.lessons:
        path = Path(__file__).parent / f"wrong_answers/{lesson}.toml"
        answers.append([(lesson, answer) for answer in tomllib.loads(path.read_text())["answer"]])
        expect(len(answers[-1]) >= 3, f"{lesson} has fewer than three wrong answers")

    # One wrong answer of every lesson is graded at a time, so that they build side by side.
    for each in itertools.zip_longest(*answers):
        batch = {f"{lesson}:{wrong['problem']}": wrong for lesson, wrong in filter(None, each)}
        for name, wrong in batch.items():
            lesson = name.partition(":")[0]
            tree.answer(lesson).write_text(
                edited(solved.answer(lesson).read_text(), wrong["edits"])
            )
        for test in tree.grade(*batch)["tests"]:
            wrong, message = batch[test["name"]], test["output"].rpartition("\nHint:")[0]
            expect(
                test["score"] == 0
                and "does not build" not in message
                and re.search(wrong["says"], message) is not None,
                f"{test['name']}, where {wrong['mistake']}: {message or 'passed'}",
            )
    return sum(map(len, answers))


def check_handout(tree: Tree, lesson: str) -> None:
    text = (PROJECT / f"docs/course/{lesson}.md").read_text()
    prose = re.sub(r"(?s)```.*?```", "", text)
    expect(len(re.findall(r"[A-Za-z]+", prose)) >= 500, f"{lesson}.md is under 500 words")
    expect("```mermaid" in text or "![" in text, f"{lesson}.md has no figure")
    for problem in tomllib.loads((tree.root / lesson / "problems.toml").read_text())["problem"]:
        row = f"| `{problem['name']}` | {problem['points']} |"
        expect(row in text, f"{lesson}.md lacks the row {row}")
    for path in re.findall(r"`(\w+/[\w/.]+)`", text):
        expect((PROJECT / path).exists() or (tree.root / path).exists(), f"{lesson}.md: no {path}")


def check_forbidden_names(tree: Tree) -> None:
    """A name that is misspelt, or that the library has changed, would forbid nothing."""
    archive = next(tree.root.glob("library/**/libshardgrad.a"))
    compiled = subprocess.check_output(["nm", "--demangle", archive], text=True)
    headers = [path.read_text() for path in tree.root.glob("library/include/**/*.h")]
    for lesson in tree.lessons:
        table = tomllib.loads((tree.root / lesson / "problems.toml").read_text())
        for name in table.get("forbidden", []):
            # A template is not in the archive, so it is looked for in its namespace's headers.
            *_, scope, last = f"shardgrad::{name}".split("::")
            inside = rf"namespace [\w:]*{scope} {{((?!\nnamespace (?!detail)).)*"
            template = rf"(?s){inside}\ntemplate [^;{{]*\b{last}"
            is_known = re.search(rf" shardgrad::(ops::)?{name}", compiled) or any(
                re.search(template, header) for header in headers
            )
            expect(bool(is_known), f"{lesson} forbids sg::{name}, which the library lacks")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("build", type=Path, help="where the library was built")
    parser.add_argument("lessons", nargs="*", help="by default, all")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory(prefix="shardgrad course.") as scratch:
        only = ["--lessons", *options.lessons] if options.lessons else []
        tree = Tree(Path(scratch, "blank"), options.build, *only)
        solved = Tree(Path(scratch, "solved"), options.build, "--solutions", *only)
        for lesson in tree.lessons:
            check_handout(tree, lesson)
        check_forbidden_names(tree)
        check_blank(tree)
        # The trees differ only in the answers, so the checks need not be compiled again.
        for lesson in tree.lessons:
            shutil.copy2(solved.answer(lesson), tree.answer(lesson))
        check_solved(tree)
        count = check_wrong_answers(tree, solved)
    print(f"{len(tree.lessons)} lessons and {count} wrong answers: {len(failures)} faults")
    sys.exit(1 if failures else 0)


if __name__ == "__main__":
    try:
        main()
    except FileNotFoundError as error:
        sys.exit(f"{error.filename} is missing; docs/course/teachers.md says what a lesson needs")
    except subprocess.CalledProcessError as error:
        sys.exit(str(error))
