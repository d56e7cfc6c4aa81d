"""Fails if the top-level modules of a crate use each other in a circle. Tests don't count.

Arguments are crates' root files. `--graph` prints what each module uses.
"""

import re
import sys
from collections.abc import Iterator
from graphlib import CycleError, TopologicalSorter
from pathlib import Path

COMMENT_OR_TEXT = re.compile(r'''//[^\n]*|r(#*)".*?"\1|'\\?"'|"(?:\\.|[^"\\])*"''', re.DOTALL)
INLINE_TESTS = re.compile(r"^#\[cfg\(test\)\]\nmod \w+ \{.*?^\}", re.DOTALL | re.MULTILINE)
# Tests, and files that are borrowed from another crate.
OTHER_FILES = re.compile(r"#\[(?:cfg\(test\)|path = )\]\n(?:#\[.*\n)*(?:pub\S* )?mod \w+;")
MODULE = re.compile(r"^(?:pub\S* )?mod (\w+);", re.MULTILINE)

# By module: each module that it uses, and one file that does so.
Graph = dict[str, dict[str, Path]]


def code(file: Path) -> str:
    text = COMMENT_OR_TEXT.sub("", file.read_text())
    return OTHER_FILES.sub("", INLINE_TESTS.sub("", text))


def files(folder: Path, module: str, depth: int = 1) -> Iterator[tuple[Path, int]]:
    """A module's file and its children's, each with its distance from the crate's root."""
    file = folder / f"{module}.rs"
    file = file if file.exists() else folder / module / "mod.rs"
    yield file, depth
    for child in MODULE.findall(code(file)):
        yield from files(folder / module, child, depth + 1)


def first_names(text: str, depth: int) -> Iterator[str]:
    """What paths name in the crate's root: `a` and `c` for `crate::{a::b, c}`."""
    for path in re.finditer(rf"(?<![\w:])(?:crate::|(?:super::){{{depth}}})(\w+|\{{[^;]*)", text):
        names = path[1].removeprefix("{")
        while (flat := re.sub(r"\{[^{}]*\}", "", names)) != names:
            names = flat
        yield from re.findall(r"(?:^|,)\s*(\w+)", names)


def graph(root: Path) -> Graph:
    text = code(root)
    modules = MODULE.findall(text)
    homes = {module: module for module in modules}
    for module, names in re.findall(r"\buse (?:crate::|self::)?(\w+)::([^;]+);", text):
        if module in modules:
            homes |= {name: module for name in re.findall(r"\w+", names) if name not in modules}
    uses: Graph = {module: {} for module in modules}
    for module in modules:
        for file, depth in files(root.parent, module):
            for name in first_names(code(file), depth):
                if homes.get(name, module) != module:
                    uses[module].setdefault(homes[name], file)
    return uses


def main(arguments: list[str]) -> int:
    failed = False
    for root in (Path(argument) for argument in arguments if argument != "--graph"):
        uses = graph(root)
        if "--graph" in arguments:
            print(root, *(f"  {name}: {' '.join(sorted(uses[name]))}" for name in uses), sep="\n")
        try:
            TopologicalSorter(uses).prepare()
        except CycleError as error:
            failed, circle = True, error.args[1][::-1]
            print(f"{root}: these modules form a cycle; move what they share to a lower one")
            for user, used in zip(circle, circle[1:], strict=False):
                print(f"  {user} uses {used} in {uses[user][used]}")
    return int(failed)


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
