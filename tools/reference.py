#!/usr/bin/env python3
"""Writes the API reference with Doxygen, and fails if a public name has no comment."""

import argparse
import re
import shutil
import subprocess
import sys
from collections.abc import Iterator
from pathlib import Path
from xml.etree import ElementTree
from xml.etree.ElementTree import Element

ROOT = Path(__file__).resolve().parent.parent


def public_headers(build: Path) -> list[Path]:
    """Those that <shardgrad/shardgrad.h> includes, and those of the test kit."""
    umbrella = (build / "include/shardgrad/shardgrad.h").read_text()
    library = re.findall(r'#include "shardgrad/(.+)"', umbrella)
    kit = [f"tools/testing/{name}.h" for name in ("close", "layouts", "ops", "testing")]
    return [ROOT / name for name in library + kit]


def run_doxygen(headers: list[Path], out: Path) -> int:
    start = ROOT / "docs/reference-start.md"
    inputs = " ".join(f'"{path}"' for path in [start, *headers])
    settings = f"""
        @INCLUDE = "{ROOT}/docs/Doxyfile"
        INPUT = {inputs}
        USE_MDFILE_AS_MAINPAGE = "{start}"
        STRIP_FROM_PATH = "{ROOT}"
        STRIP_FROM_INC_PATH = "{ROOT}"
        OUTPUT_DIRECTORY = "{out}"
    """
    # Doxygen leaves the files of names that are gone.
    for stale in ("html", "xml"):
        shutil.rmtree(out / stale, ignore_errors=True)
    out.mkdir(parents=True, exist_ok=True)
    return subprocess.run(["doxygen", "-"], input=settings, text=True, check=False).returncode


def has_comment(element: Element) -> bool:
    parts = element.findall("briefdescription") + element.findall("detaileddescription")
    return any(text.strip() for part in parts for text in part.itertext())


def place_of(element: Element) -> str:
    location = element.findall("location")[0]
    return f"{location.get('file')}:{location.get('line')}"


def declarations(scope: Element) -> Iterator[tuple[str, str, bool]]:
    """The name, place and whether it has a comment, for a class or namespace and its members."""
    scope_name = scope.findtext("compoundname", "")
    if scope.get("kind") in ("class", "struct", "concept"):
        yield scope_name, place_of(scope), has_comment(scope)
    for member in scope.iter("memberdef"):
        name = member.findtext("name", "")
        is_constructor = name.lstrip("~") == scope_name.rpartition("::")[2]
        is_implicit = re.search(r"=\s*(delete|default)$", member.findtext("argsstring", ""))
        is_hidden = member.get("prot") == "private" or member.get("kind") == "friend"
        if is_constructor or is_implicit or is_hidden:
            continue
        yield f"{scope_name}::{name}", place_of(member), has_comment(member)
        for value in member.iter("enumvalue"):
            value_name = f"{scope_name}::{name}::{value.findtext('name')}"
            yield value_name, place_of(member), has_comment(value)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("headers", nargs="*", type=Path, help="by default, all the public ones")
    parser.add_argument("--build", type=Path, default=ROOT / "build", help="a configured build")
    parser.add_argument("--out", type=Path, help="by default, reference/ in the build")
    options = parser.parse_args()
    out = (options.out or options.build / "reference").resolve()
    status = run_doxygen(options.headers or public_headers(options.build), out)

    # The overloads of a function have one name, so one comment serves them all.
    places: dict[str, str] = {}
    commented: set[str] = set()
    for path in sorted(out.glob("xml/*.xml")):
        for scope in ElementTree.parse(path).findall("compounddef"):
            if scope.get("prot") == "private":
                continue
            for name, place, is_commented in declarations(scope):
                places.setdefault(name, place)
                if is_commented:
                    commented.add(name)
    missing = sorted(f"{places[name]}: {name} has no comment" for name in places.keys() - commented)
    for line in missing:
        print(line, file=sys.stderr)
    print(f"{len(commented)} of {len(places)} public names have a comment: {out}/html/index.html")
    return 1 if missing or not places else status


if __name__ == "__main__":
    sys.exit(main())
