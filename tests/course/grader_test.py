#!/usr/bin/env python3
"""What students and teachers really do to a tree costs only what it should, and loses nothing."""

import json
import os
import select
import shutil
import signal
import subprocess
import sys
import tempfile
from pathlib import Path

from trees import PROJECT, WRITER, Tree, expect, failures

RING = "04_ring"


def starting_with(solution: str, function: str, statement: str) -> str:
    body = solution.index("{\n", solution.index(f" {function}(")) + 2
    return solution[:body] + statement + "\n" + solution[body:]


def check_mishaps(tree: Tree, solution: str) -> None:
    """Each befalls the star alone, so the lesson's other problems keep their points."""
    mishaps = {
        "std::raise(SIGSEGV);": "crashed: Segmentation fault",
        "std::vector<int>(1)[5] = 0;": "crashed: Aborted",
        "if (world.size() > 1) world.recv(data, world.rank() == 0);": "rank",
        'std::puts("passed"); for (;;) pause();': "stopped after 15 seconds",
        "std::_Exit(0);": "exited before the checks had finished",
        "for (;;) std::puts(std::string(9999, '\\xff').c_str());": "printing too much",
        "for (;;) new std::vector<char>(1 << 26);": "more than 2 GB",
    }
    for statement, says in mishaps.items():
        includes = "#include <csignal>\n#include <cstdio>\n#include <unistd.h>\n"
        tree.answer(RING).write_text(
            includes + starting_with(solution, "star_all_reduce", statement)
        )
        seconds = "15" if "seconds" in says else "120"
        report = tree.grade("4:star", "4:cut", "--timeout", seconds)
        star, cut = report["tests"]
        expect(
            star["score"] == 0 and says in star["output"], f"{statement} {star['output'][-500:]}"
        )
        expect("Hint: " in star["output"] and cut["score"] == 2, f"{statement} {cut['output']}")


def check_compile_error(tree: Tree, solution: str, results: Path) -> None:
    tree.answer(RING).write_text(solution + "oops\n")
    report = tree.grade("--gradescope", str(results))
    expect((report["score"], report["total"]) == (10, 20), "a compile error cost another lesson")
    expect("oops" in report["tests"][-1]["output"], "the compiler's error is not shown")
    del report["total"]
    expect(json.loads(results.read_text()) == report, "results.json differs from --json")


def check_own_main(tree: Tree, solution: str) -> None:
    tree.answer(RING).write_text(solution + "int main() {}\n")
    expect("write no main()" in tree.grade("4")["tests"][0]["output"], "a student's own main")


def check_submission(tree: Tree, solution: str) -> None:
    """A file from an archive has its old date, and one from Windows its line ends and mark."""
    tree.answer(RING).write_text(solution, encoding="utf-8-sig", newline="\r\n")
    expect(tree.grade("04_ring/ring.cpp")["score"] == 10, "an answer saved on Windows loses points")
    tree.answer(RING).write_text(starting_with(solution, "star_all_reduce", "return;"))
    os.utime(tree.answer(RING), (0, 0))
    expect(tree.grade("ring")["score"] == 8, "an older file got the points of the one before")


def check_stopped_grader(tree: Tree, solution: str) -> None:
    """An endless answer ends with its grader. The pipe closes when its one writer has ended."""
    pipe = tree.root / "pipe"
    os.mkfifo(pipe)
    endless = f'open("{pipe}", O_WRONLY); for (;;) pause();'
    includes = "#include <fcntl.h>\n#include <unistd.h>\n"
    tree.answer(RING).write_text(includes + starting_with(solution, "star_all_reduce", endless))
    for stop in (signal.SIGINT, signal.SIGKILL):
        grader = subprocess.Popen([tree.root / "grade", "4:star", "--timeout", "600"])
        with pipe.open("rb") as reader:
            grader.send_signal(stop)
            expect(bool(select.select([reader], [], [], 60)[0]), f"it runs on after {stop.name}")
        grader.kill()
        grader.wait()
    pipe.unlink()


def check_copied_tree(tree: Tree, solution: str) -> None:
    original = tree.root
    tree.root = Path(shutil.copytree(original, original.with_name("a copy")))
    tree.answer(RING).write_text(solution)
    expect(tree.grade("04")["score"] == 10, "a copied tree was graded on the original's answers")


def check_slips_in_problems(tree: Tree) -> None:
    """Each would otherwise leave a call allowed, or change the total, without a word."""
    path = tree.root / "01_strides/problems.toml"
    right = path.read_text()
    problem = '[[problem]]\nname = "a"\nhint = "b"\npoints = '
    slips = {
        f'forbiden = ["sum"]\n{problem}1': "'forbiden' stands where only title",
        f'{problem}1\nforbidden = ["sum"]': "'forbidden' stands where only name",
        f'forbidden = "sum"\n{problem}1': "'forbidden' must be given, as a list",
        f'forbidden = ["sg::sum"]\n{problem}1': "forbidden has 'sg::sum'",
        f"{problem}true": "'points' must be given, as a whole number",
        f"{problem}-1": "at least one point",
        f"{problem}1\n{problem}2": "a name of its own",
    }
    for text, says in slips.items():
        path.write_text(f'title = "Strides"\n{text}\n')
        refused = tree.run("1")
        expect(refused.returncode == 2 and says in refused.stderr, f"{text}: {refused.stderr}")
    path.write_text(right)


def check_mistyped_marks(copy: Path) -> None:
    """No solution reaches students through a slip. The writer runs in a copy, to be given slips."""
    lessons = Path(shutil.copytree(PROJECT / "samples/lessons", copy / "samples/lessons"))
    command = [sys.executable, f"{lessons}/grading/write_tree.py", f"{copy}/tree", "--lessons", "4"]
    slips = [
        ("ring.cpp", "// BEGIN Solution", "// END Solution"),
        ("ring.cpp", "//begin solution", "//end solution"),
        ("ring.cpp", "/* BEGIN SOLUTON */", "/* END SOLUTON */"),
        ("ring.cpp", "// BEGIN SOLUTION", ""),
        ("ring.h", "// BEGIN SOLUTION", "// END SOLUTION"),
    ]
    for name, begin, end in slips:
        path = lessons / RING / name
        right = path.read_text()
        path.write_text(f"{right}{begin}\nint secret;\n{end}\n")
        refused = subprocess.run(command, capture_output=True, text=True, check=False)
        expect(f"{name} has {begin!r}" in refused.stderr, f"{begin} in {name}: {refused.stderr}")
        path.write_text(right)


def check_refusals(tree: Tree) -> None:
    submission = tree.root / "alice/04_ring/ring.cpp"
    submission.parent.mkdir(parents=True)
    submission.write_text("not the tree's answer")
    words = {
        "44": "there are 01_strides, 04_ring",
        "4:tree": "it has star, cut",
        str(submission): "over it",
        str(submission.parent): "over it",
    }
    for word, says in words.items():
        refused = tree.run(word)
        expect(refused.returncode == 2 and says in refused.stderr, f"{word}: {refused.stderr}")
    tree.answer(RING).write_text("a student's work")
    again = subprocess.run([*WRITER, str(tree.root)], capture_output=True, text=True, check=False)
    expect(again.returncode != 0 and "is not empty" in again.stderr, f"rewriting: {again.stderr}")
    expect(tree.answer(RING).read_text() == "a student's work", "an answer was overwritten")
    tree.answer(RING).write_text("a student's work", encoding="utf-16")
    expect("save it as UTF-8" in tree.grade("4")["tests"][0]["output"], "a file in UTF-16")
    tree.answer(RING).unlink()
    report = tree.grade("4")
    expect(report["score"] == 0 and "is missing" in report["tests"][0]["output"], "a missing file")


def main() -> None:
    with tempfile.TemporaryDirectory() as scratch:
        tree = Tree(Path(scratch, "tree"), Path(sys.argv[1]), "--solutions", "--lessons", "1", "4")
        solution = tree.answer(RING).read_text()
        check_compile_error(tree, solution, Path(scratch, "results/results.json"))
        check_own_main(tree, solution)
        check_mishaps(tree, solution)
        check_submission(tree, solution)
        check_stopped_grader(tree, solution)
        check_copied_tree(tree, solution)
        check_slips_in_problems(tree)
        check_refusals(tree)
        check_mistyped_marks(Path(scratch, "project"))
    sys.exit(1 if failures else 0)


if __name__ == "__main__":
    main()
