"""The lessons of a folder, as their problems.toml files describe them."""

import re
import tomllib
from dataclasses import dataclass
from pathlib import Path
from typing import Any


class CourseError(Exception):
    """A fault that the user can mend. It is shown without a traceback."""


@dataclass(frozen=True)
class Problem:
    name: str
    points: int
    hint: str


@dataclass(frozen=True)
class Lesson:
    folder: Path
    title: str
    problems: list[Problem]
    forbidden: list[str]  # how the names start of library functions that would do the work
    borrows: list[str]  # files of shardgrad's source that the lesson is built with

    @property
    def name(self) -> str:
        return self.folder.name

    @property
    def answer(self) -> Path:
        """The one file that the student edits: 04_ring/ring.cpp."""
        return self.folder / f"{self.name[3:]}.cpp"


def check_keys(table: dict[str, Any], **kinds: type) -> None:
    """A key that is misspelt or of the wrong kind would be passed over, and forbid nothing."""
    names = {str: "text in quotes", int: "a whole number", list: "a list in brackets"}
    if unknown := table.keys() - kinds.keys():
        raise ValueError(f"{min(unknown)!r} stands where only {', '.join(kinds)} may")
    for key, kind in kinds.items():
        if type(table.get(key)) is not kind:
            raise ValueError(f"{key!r} must be given, as {names[kind]}")


def read_lesson(path: Path) -> Lesson:
    try:
        table = {"forbidden": [], "borrows": [], **tomllib.loads(path.read_text("utf-8-sig"))}
        check_keys(table, title=str, problem=list, forbidden=list, borrows=list)
        for row in table["problem"]:
            check_keys(dict(row), name=str, points=int, hint=str)
        problems = [Problem(**row) for row in table["problem"]]
        if len({problem.name for problem in problems if problem.points > 0}) < len(problems):
            raise ValueError("each problem needs a name of its own, and at least one point")
        for name in table["forbidden"]:
            if not re.fullmatch(r"(?!sg::|shardgrad::|ops::)\w[\w:]*", str(name)):
                raise ValueError(f"forbidden has {name!r}; write names as matmul or dist::all_")
        return Lesson(path.parent, table["title"], problems, table["forbidden"], table["borrows"])
    except (ValueError, TypeError) as error:
        raise CourseError(f"{path}: {error}") from error


def read_lessons(root: Path) -> list[Lesson]:
    return [read_lesson(path) for path in sorted(root.glob("[0-9][0-9]_*/problems.toml"))]


def find_lesson(lessons: list[Lesson], word: str) -> Lesson:
    """Takes 4, 04, ring, 04_ring, or the path of that lesson's folder or file."""
    stem = Path(word).stem.removeprefix("lesson_")
    for lesson in lessons:
        if stem.zfill(2) in (lesson.name, lesson.name[:2], lesson.name[3:]) and stem:
            return lesson
    names = ", ".join(lesson.name for lesson in lessons)
    raise CourseError(f"there is no lesson {word!r}; there are {names}")
