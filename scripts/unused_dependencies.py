"""Fails if a manifest names a dependency that its package's source never mentions.

Arguments are the paths of all Cargo.toml files. rustc's own lint looks at one target at a time,
so it would report whatever only a package's other targets use.
"""

import os
import re
import sys
import tomllib
from collections.abc import Iterator
from pathlib import Path

TABLES = ("dependencies", "dev-dependencies", "build-dependencies")
COMMENT = re.compile(r"^\s*//.*", re.MULTILINE)
# The first name of a path, or what `use name as other` renames.
CRATE = re.compile(r"(?<!\w)(?<!\w::)\w+(?=::)|(?<=use )\w+")


def sources(package: Path, packages: set[Path]) -> Iterator[str]:
    """A package's Rust, with the files that it takes from elsewhere through `#[path]`."""
    for folder, children, files in os.walk(package):
        children[:] = [it for it in children if it != "target" and Path(folder, it) not in packages]
        for text in (Path(folder, it).read_text() for it in files if it.endswith(".rs")):
            yield text
            for path in re.findall(r'#\[path = "(.+\.rs)"\]', text):
                file = Path(folder, path)
                borrowed = file.parent.rglob("*.rs") if file.name == "mod.rs" else [file]
                yield from (it.read_text() for it in borrowed)


def unused(paths: list[Path]) -> Iterator[tuple[Path, str]]:
    manifests = {path: tomllib.loads(path.read_text()) for path in paths}
    wanted = {path: [n for t in TABLES for n in it.get(t, {})] for path, it in manifests.items()}
    for path, manifest in manifests.items():
        for name in manifest.get("workspace", {}).get("dependencies", {}):
            if not any(name in names for names in wanted.values()):
                yield path, name
        if wanted[path]:
            text = "\n".join(sources(path.parent, {it.parent for it in paths}))
            used = set(CRATE.findall(COMMENT.sub("", text)))
            yield from ((path, it) for it in wanted[path] if it.replace("-", "_") not in used)


def main(arguments: list[str]) -> int:
    found = list(unused([Path(argument) for argument in arguments]))
    for path, name in found:
        print(f"{path}: nothing uses the dependency `{name}`; remove it")
    return int(bool(found))


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
