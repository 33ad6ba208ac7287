#!/usr/bin/env python3
"""Writes the students' tree from the solutions. ./run course calls this."""

import argparse
import re
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

from lessons import CourseError, Lesson, find_lesson, read_lessons

LESSONS = Path(__file__).resolve().parent.parent
PROJECT = LESSONS.parent.parent

# A SOLUTION is in a function, and leaves a hole. HELPERS, which only solutions use, leave nothing.
MARKED = re.compile(r"^( *)// BEGIN (SOLUTION|HELPERS)\n(.*?)^ *// END \2\n(\n?)", re.M | re.S)
# A mistyped pair of marks would hand out the solution between them.
LIKE_A_MARK = re.compile(
    r"(//|/\*)\W*((?i:(begin|start|end)[ _-]*(sol|help)\w*|(solution|helpers?)\W*(begin|end))"
    r"|(BEGIN|END)\b|SOLUTION).*"
)

GRADE = """#!/bin/sh
exec python3 -B "$(dirname "$(readlink -f "$0")")/grading/grade.py" "$@"
"""

README = """# The shardgrad course

Start with [the course's first page](docs/course/README.md), which says how to work on a lesson.

"""


def without_solutions(marked: re.Match[str]) -> str:
    indent, kind, _, blank_line = marked.groups()
    return f"{indent}not_written_yet();\n{blank_line}" if kind == "SOLUTION" else ""


def write_lesson(lesson: Lesson, tree: Path, solutions: bool) -> None:
    shutil.copytree(lesson.folder, tree / lesson.name)
    text = MARKED.sub(r"\3\4" if solutions else without_solutions, lesson.answer.read_text())
    (tree / lesson.name / lesson.answer.name).write_text(text)
    for path in filter(Path.is_file, (tree / lesson.name).iterdir()):
        if stray := LIKE_A_MARK.search(path.read_text(errors="replace")):
            raise CourseError(
                f"{lesson.name}/{path.name} has {stray[0]!r}. Marks go in {lesson.answer.name}, in "
                "pairs, on lines of their own: // BEGIN SOLUTION and // END SOLUTION, or HELPERS"
            )
    for name in lesson.borrows:
        (tree / "borrowed" / name).parent.mkdir(parents=True, exist_ok=True)
        shutil.copy(PROJECT / name, tree / "borrowed" / name)


def write_tree(tree: Path, lessons: list[Lesson], solutions: bool) -> None:
    for lesson in lessons:
        write_lesson(lesson, tree, solutions)
    left_out = shutil.ignore_patterns(Path(__file__).name, "__pycache__")
    shutil.copytree(LESSONS / "grading", tree / "grading", ignore=left_out)
    shutil.copytree(PROJECT / "docs", tree / "docs")
    shutil.copy(LESSONS / "CMakeLists.txt", tree)
    links = [f"- [{each.name}: {each.title}](docs/course/{each.name}.md)\n" for each in lessons]
    (tree / "README.md").write_text(README + "".join(links))
    (tree / ".gitignore").write_text("/build/\n/library/\n/.lock\n")
    (tree / ".gitattributes").write_text("/grade eol=lf\n")
    (tree / "grade").write_text(GRADE)
    (tree / "grade").chmod(0o755)


def main() -> None:
    parser = argparse.ArgumentParser(prog="./run course", description="Writes the students' tree.")
    add = parser.add_argument
    add("folder", type=Path, metavar="DIR", help="a new or empty folder")
    add("--solutions", action="store_true", help="leave the solutions in")
    add("--lessons", nargs="+", default=[], metavar="LESSON", help="only these, as in 4 6 7")
    add("--build", type=Path, default=PROJECT / "build", help="where the library was built")
    add("--dry-run", action="store_true", help="only check the arguments")
    options = parser.parse_args()

    everything = read_lessons(LESSONS)
    wanted = {find_lesson(everything, word).name for word in options.lessons}
    lessons = [lesson for lesson in everything if lesson.name in wanted or not wanted]
    if options.folder.exists() and any(options.folder.iterdir()):
        raise CourseError(f"{options.folder} is not empty, and may hold someone's answers")
    if options.dry_run:
        return

    # The folder is filled last, so that a failure leaves it empty for the next attempt.
    with tempfile.TemporaryDirectory() as scratch:
        write_tree(Path(scratch), lessons, options.solutions)
        install = ["cmake", "--install", options.build, "--component", "library"]
        subprocess.check_output([*install, "--prefix", f"{scratch}/library"])
        options.folder.mkdir(parents=True, exist_ok=True)
        for entry in Path(scratch).iterdir():
            shutil.move(entry, options.folder)
    print(f"Wrote the tree. Begin at {options.folder / 'README.md'}")


if __name__ == "__main__":
    try:
        main()
    except (CourseError, OSError, subprocess.CalledProcessError) as error:
        sys.exit(f"error: {error}")
