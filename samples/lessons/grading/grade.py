"""Builds the lessons and gives points for each problem. The status is 0 only for full marks."""

import argparse
import fcntl
import json
import signal
import sys
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TextIO

from building import CORES, build_lessons
from lessons import CourseError, Lesson, Problem, find_lesson, read_lessons
from running import run_lesson

ROOT = Path(__file__).resolve().parent.parent
LINES_SHOWN = 30


@dataclass(frozen=True)
class Result:
    lesson: Lesson
    problem: Problem
    passed: bool
    message: str = ""
    hint: str = ""

    @property
    def score(self) -> int:
        return self.problem.points if self.passed else 0


def check(lesson: Lesson, problem: Problem, seconds: float) -> Result:
    status, lines = run_lesson(lesson, problem.name, seconds)
    if status == 0 and lines and lines[-1].endswith("passed"):
        return Result(lesson, problem, True)
    if status == 0 or not lines:
        lines.append("it exited before the checks had finished")
    message = "\n".join(line[-1000:] for line in lines[-LINES_SHOWN:])
    # A problem's own hint would give away what the student has yet to try.
    start = f"Read docs/course/{lesson.name}.md, and edit {lesson.name}/{lesson.answer.name}."
    hint = start if "not written yet" in message else problem.hint
    return Result(lesson, problem, False, message, hint)


def show(result: Result, previous: Result | None) -> None:
    if previous is None or previous.lesson != result.lesson:
        print(f"{result.lesson.name}: {result.lesson.title}")
    print(f"  {result.score:2} / {result.problem.points:<2} {result.problem.name}")
    if not result.passed:
        is_repeated = previous is not None and previous.message == result.message
        message = "the same" if is_repeated and "\n" in result.message else result.message
        for line in f"{message}\nHint: {result.hint}".splitlines():
            print(f"          {line}")
    sys.stdout.flush()


def report(results: list[Result]) -> dict[str, object]:
    """The results in the form of Gradescope's results.json, and `total`."""
    tests = [
        {
            "name": f"{result.lesson.name}:{result.problem.name}",
            "score": result.score,
            "max_score": result.problem.points,
            "status": "passed" if result.passed else "failed",
            "output": "" if result.passed else f"{result.message}\nHint: {result.hint}",
        }
        for result in results
    ]
    score = sum(result.score for result in results)
    total = sum(result.problem.points for result in results)
    return {"score": score, "total": total, "tests": tests}


def refuse_other_file(word: str, lesson: Lesson) -> None:
    """Someone who names a submission's path must not be given the points of the tree's own file."""
    path = Path(word) if Path(word).exists() else ROOT / word
    if ("/" in word or path.suffix) and path.resolve() not in (
        lesson.folder.resolve(),
        lesson.answer.resolve(),
    ):
        raise CourseError(f"only {lesson.answer} can be graded; copy {word} over it")


def choose(words: list[str]) -> list[Lesson]:
    """The lessons that the words name, each with only the problems that they name."""
    lessons = read_lessons(ROOT)
    wanted: set[tuple[str, str]] = set()
    for word in words or [lesson.name for lesson in lessons]:
        lesson_word, _, name = word.partition(":")
        lesson = find_lesson(lessons, lesson_word)
        refuse_other_file(lesson_word, lesson)
        names = [problem.name for problem in lesson.problems]
        if name and name not in names:
            raise CourseError(f"{lesson.name} has no problem {name!r}; it has {', '.join(names)}")
        wanted.update((lesson.name, each) for each in ([name] if name else names))
    chosen = [
        replace(lesson, problems=[p for p in lesson.problems if (lesson.name, p.name) in wanted])
        for lesson in lessons
    ]
    return [lesson for lesson in chosen if lesson.problems]


def measure(lessons: list[Lesson], refusals: dict[str, str], seconds: float) -> bool:
    worked = not refusals
    for lesson in lessons:
        print(f"{lesson.name}: {lesson.title}", flush=True)
        if lesson.name in refusals:
            print(refusals[lesson.name])
            continue
        status, lines = run_lesson(lesson, "--measure", seconds)
        print(*lines, sep="\n")
        worked = worked and status == 0
    return worked


def grade(lessons: list[Lesson], refusals: dict[str, str], seconds: float) -> list[Result]:
    def result_of(task: tuple[Lesson, Problem]) -> Result:
        lesson, problem = task
        if lesson.name in refusals:
            hint = "No problem of this lesson is checked until that is mended."
            return Result(lesson, problem, False, refusals[lesson.name], hint)
        return check(lesson, problem, seconds)

    tasks = [(lesson, problem) for lesson in lessons for problem in lesson.problems]
    results: list[Result] = []
    with ThreadPoolExecutor(CORES) as pool:
        for result in pool.map(result_of, tasks):
            show(result, results[-1] if results else None)
            results.append(result)
    return results


def main() -> bool:
    parser = argparse.ArgumentParser(prog="grade", description=__doc__)
    add = parser.add_argument
    add("lessons", nargs="*", metavar="LESSON[:PROBLEM]", help="as in 4 or 4:star; by default, all")
    add("--measure", action="store_true", help="run the handout's measurement on your code instead")
    add("--json", action="store_true", help="end with a line of JSON, which has score and total")
    add("--gradescope", type=Path, metavar="FILE", help="write Gradescope's results.json there")
    add("--timeout", type=float, default=60, metavar="SECONDS", help="for each problem (60)")
    options = parser.parse_intermixed_args()
    if options.measure and (options.json or options.gradescope):
        parser.error("--measure gives no points, so it goes with neither --json nor --gradescope")
    if not 0 < options.timeout < 1e6:
        parser.error("--timeout must be a positive number of seconds, below a million")

    lessons = choose(options.lessons)
    refusals = build_lessons(lessons, ROOT)
    if options.measure:
        return measure(lessons, refusals, options.timeout)
    summary = report(grade(lessons, refusals, options.timeout))
    print(f"{summary['score']} of {summary['total']} points")
    if options.json:
        print(json.dumps(summary))
    if options.gradescope:
        options.gradescope.parent.mkdir(parents=True, exist_ok=True)
        known_keys = {key: summary[key] for key in ("score", "tests")}
        options.gradescope.write_text(json.dumps(known_keys, indent=1) + "\n")
    return summary["score"] == summary["total"]


def wait_for_turn(lock: TextIO) -> None:
    """Two graders in one tree would spoil its build."""
    try:
        fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        print("Waiting for another grade in this tree to finish.", file=sys.stderr)
        fcntl.flock(lock, fcntl.LOCK_EX)


if __name__ == "__main__":
    signal.signal(signal.SIGINT, signal.SIG_DFL)  # Python would first wait for the running checks
    try:
        with open(ROOT / ".lock", "a") as lock:  # NFS locks only a file that is open for writing
            wait_for_turn(lock)
            sys.exit(0 if main() else 1)
    except (CourseError, OSError) as error:
        print(f"error: {error}", file=sys.stderr)
        sys.exit(2)
