"""Builds the lessons of a students' tree, and looks at what their answers call."""

import os
import re
import shutil
import subprocess
from pathlib import Path

from lessons import CourseError, Lesson
from running import ENDS_WITH_GRADER

CORES = len(os.sched_getaffinity(0))


def run(*command: str | Path) -> subprocess.CompletedProcess[str]:
    return subprocess.run(
        [*ENDS_WITH_GRADER, *command],
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        errors="replace",
        check=False,
    )


def configure(root: Path, build: Path) -> None:
    # A build holds absolute paths, so that of a copied tree would compile the original's answers.
    home = build / "made-for"
    if home.exists() and home.read_bytes() == bytes(root):
        return
    shutil.rmtree(build, ignore_errors=True)
    configured = run("cmake", "-S", root, "-B", build, "-G", "Ninja")
    if configured.returncode != 0:
        absent = "\nThis tree has no library/; see Handing it out in docs/course/teachers.md."
        advice = "" if (root / "library").exists() else absent
        raise CourseError(f"CMake could not set up the build:\n{configured.stdout}{advice}")
    home.write_bytes(bytes(root))


def notice_replaced_answer(lesson: Lesson, build: Path) -> None:
    """Ninja goes by dates, but an answer that was unpacked may be older than the last build."""
    answer, last_built = lesson.answer.read_bytes(), build / f"{lesson.name}.last-built"
    if not last_built.exists() or last_built.read_bytes() != answer:
        for compiled in build.glob(f"CMakeFiles/answer_{lesson.name}.dir/**/*.o"):
            compiled.unlink()
        last_built.write_bytes(answer)


def compile_lessons(lessons: list[Lesson], build: Path) -> dict[str, str]:
    """Returns the compiler's first errors for each lesson that does not build."""

    def ninja(*chosen: Lesson) -> subprocess.CompletedProcess[str]:
        targets = [f"lesson_{lesson.name}" for lesson in chosen]
        return run("ninja", "-C", build, "--quiet", "-k", "0", "-j", str(CORES), *targets)

    for lesson in lessons:
        notice_replaced_answer(lesson, build)
    if not lessons or ninja(*lessons).returncode == 0:
        return {}
    errors = {}
    for lesson in lessons:
        alone = ninja(lesson)
        if alone.returncode != 0:
            # Ninja repeats the failed command in the line after FAILED, which only hides the error.
            lines = re.sub(r"(?m)^FAILED: .*\n.*\n|^ninja: (Ent|build).*\n", "", alone.stdout)
            heading = "it does not build:"
            if re.search("undefined reference|multiple definition", lines):
                heading += " keep each function's signature as in the header, and write no main()"
            errors[lesson.name] = "\n".join([heading, *lines.splitlines()[:30]])
    return errors


def functions_in(archive: Path) -> str:
    """The functions that compiled code defines or calls, one a line, without their types."""
    symbols = subprocess.check_output(["nm", "--portability", archive], errors="replace")
    functions = "\n".join(re.findall(r"(?m)^(\S+) [TtUW]\b", symbols))
    return subprocess.check_output(["c++filt", "--no-params"], input=functions, errors="replace")


def forbidden_call(lesson: Lesson, build: Path) -> str | None:
    """A library function that the answer calls, though it would do the student's work."""
    functions = functions_in(build / f"answers/libanswer_{lesson.name}.a")
    for start in lesson.forbidden:
        if call := re.search(rf"(?m)^shardgrad::(?:ops::)?({start}\w*)", functions):
            return f"sg::{call[1]}"
    return None


def unreadable(lesson: Lesson) -> str | None:
    name = f"{lesson.name}/{lesson.answer.name}"
    if not lesson.answer.is_file():
        return f"{name} is missing; the answer must have exactly that name"
    if b"\0" in lesson.answer.read_bytes():
        return f"{name} is saved as UTF-16, or is not text; save it as UTF-8"
    return None


def build_lessons(lessons: list[Lesson], root: Path) -> dict[str, str]:
    """Returns the reason for each lesson that cannot be graded."""
    build = root / "build"
    configure(root, build)
    reasons = {lesson.name: reason for lesson in lessons if (reason := unreadable(lesson))}
    reasons |= compile_lessons([lesson for lesson in lessons if lesson.name not in reasons], build)
    for lesson in lessons:
        if lesson.name not in reasons and (call := forbidden_call(lesson, build)):
            reasons[lesson.name] = (
                f"{lesson.answer.name} uses {call}, which this lesson asks you to do without"
            )
    return reasons
