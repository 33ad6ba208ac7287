"""The lessons of a folder, as their problems.toml files describe them."""

import tomllib
from dataclasses import dataclass
from pathlib import Path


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


def read_lesson(path: Path) -> Lesson:
    try:
        table = tomllib.loads(path.read_text(encoding="utf-8-sig"))
        problems = [
            Problem(row["name"], row["points"] + 0, row["hint"]) for row in table["problem"]
        ]
        forbidden, borrows = table.get("forbidden", []), table.get("borrows", [])
        return Lesson(path.parent, table["title"], problems, forbidden, borrows)
    except KeyError as error:
        raise CourseError(f"{path} lacks the key {error}") from error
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
