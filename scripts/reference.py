"""Makes the tables of docs/reference from the code. With --check it only prints what is stale.

A table stands between `<!-- begin NAME -->` and `<!-- end NAME -->`; the rest of a page is prose.
Commands come from the programs' --help, and everything else from the source files named below.
tests/offline/test_manual.py and the monitoring tests compare the result with the real programs.
"""

import difflib
import re
import subprocess
import sys
from collections.abc import Iterable, Iterator

from rig import ROOT, binary

CONFIGURATION = "dataplane/api/src/config/*.rs"
DROP_REASONS = "dataplane/engine/src/drop_reason.rs"
PROCESS_METRICS = "telemetry/src/metrics.rs"
DATAPLANE_METRICS = "dataplane/src/monitor/metrics.rs"
CONTROL_METRICS = "control/src/metrics.rs"

# The comments and attributes above an item.
PREAMBLE = r"((?:^ *(?:///|#\[).*\n)*)"
# Each is a marker's name, and the Markdown that belongs there.
Parts = Iterator[tuple[str, str]]


def source(pattern: str) -> str:
    paths = sorted(ROOT.glob(pattern))
    if not paths:
        sys.exit(f"error: there is no {pattern}; correct the path in scripts/reference.py")
    return "".join(path.read_text() for path in paths)


def block(text: str, heading: str) -> str:
    """The body of a top-level item such as `struct Port`, or nothing."""
    found = re.search(rf"\b{heading} {{\n(.*?)^}}", text, re.DOTALL | re.MULTILINE)
    return found[1] if found else ""


def comment(preamble: str) -> str:
    return " ".join(re.findall(r"/// (.*)", preamble))


def code(names: Iterable[str]) -> str:
    return ", ".join(f"`{name}`" for name in names)


def table(headings: str, rows: Iterable[Iterable[str]]) -> str:
    lines = [" | ".join(cell.replace("|", r"\|") for cell in row) for row in rows]
    rule = "|---" * len(headings.split("|"))
    return f"| {headings} |\n{rule}|\n" + "".join(f"| {line} |\n" for line in lines)


def read_help(program: str, *command: str) -> tuple[str, str, list[tuple[str, str]]]:
    """A command's summary, its usage, and each subcommand or option with what is said of it."""
    text = subprocess.check_output([binary(program), *command, "--help"], text=True)
    summary, usage, lists = re.split(r"^Usage: (.*)", text, flags=re.MULTILINE)
    found = re.findall(r"^ {2,6}(\S.*?)(?:  (.*))?$((?:\n+ {7,}.*)*)", lists, re.MULTILINE)
    entries = [(name, " ".join((beside + below).split())) for name, beside, below in found]
    own = [it for it in entries if it[0] not in ("help", "-h, --help", "-V, --version")]
    return " ".join(summary.split()), usage, own


def options(entries: Iterable[tuple[str, str]]) -> str:
    """A table of them, followed by one for each list of values that have their own help."""
    rows, lists = [], ""
    for name, text in entries:
        text, _, values = text.partition(" Possible values: ")
        if values:
            pairs = re.findall(r"- ([\w-]+): (.*?)(?= - [\w-]+: |$)", values)
            lists += "\n" + table(f"`{name}` | Meaning", ((f"`{a}`", b) for a, b in pairs))
        text = re.sub(r" \[env: (\w+)=.*?]", r". Also read from `\1`", text)
        text = re.sub(r" \[default: (.*?)]", r". Default: \1", text)
        text = re.sub(r" \[possible values: (.*?)]", r": \1", text)
        rows.append((f"`{name}`", text))
    return "\n" + table("Argument | Meaning", rows) + lists if rows else ""


def commands() -> Parts:
    for program in ("sidelane", "sidelane-control"):
        _, _, entries = read_help(program)
        common = [it for it in entries if it[0].startswith("-")]
        index = []
        for name, summary in (it for it in entries if it not in common):
            anchor = name if program == "sidelane" else f"{program}-{name}"
            index.append((f"[`{name}`](#{anchor})", summary))
            _, usage, own = read_help(program, name)
            yield (
                f"{program} {name}",
                f"`{usage}`\n" + options(it for it in own if it not in common),
            )
        yield program, table("Command | Job", index) + options(common)


def default_of(model: str, struct: str, key: str, kind: str, is_optional: bool) -> str:
    """What the key's accessor falls back to, or else the default of its type."""
    accessor = rf"self\.{key}\.(?:unwrap_or|map_or)\((?:Duration::from_(secs|millis)\()?(\w+)\)"
    if found := re.search(accessor, block(model, f"impl {struct}")):
        unit, value = found.groups()
        value = value.replace("_", "") + {"secs": "s", "millis": "ms", None: ""}[unit]
        return f"`{value}`"
    if not is_optional:
        return "required"
    return code(words_of(model, kind)[:1]) or ("`false`" if kind == "bool" else "none")


def words_of(model: str, kind: str) -> list[str]:
    """The spellings of an enum, of which the first is the default."""
    found = re.search(rf"words!\({re.escape(kind)} {{(.*?)}}", model, re.DOTALL)
    return re.findall(r'"(.*?)"', found[1]) if found else []


def keys(struct: str = "Config", path: str = "keys") -> Parts:
    model, rows = source(CONFIGURATION), []
    has_defaults = re.search(rf"serde\(default.*\n.*struct {struct} ", model) is not None
    fields = re.findall(PREAMBLE + r" *pub (\w+): (.*),", block(model, f"struct {struct}"), re.M)
    for preamble, key, kind in fields:
        meaning, _, default = comment(preamble).partition(" Default: ")
        if not meaning:
            sys.exit(f"error: {struct}::{key} has no comment for the manual; write one")
        words = words_of(model, kind)
        if any(f"`{word}`" not in meaning for word in words):
            meaning += f" One of {code(words)}."
        is_optional = has_defaults or "serde(default" in preamble
        default = default.rstrip(".") or default_of(model, struct, key, kind, is_optional)
        rows.append((f"`{key}`", default, meaning))
        inner = re.sub(r"\w+<|>", "", kind)
        if f"deny_unknown_fields)]\npub struct {inner} " in model:
            yield from keys(inner, f"{path} {key}")
    yield path, table("Key | Default | Meaning", rows)


def metric(name: str, kind: str, labels: Iterable[str], *rest: str) -> tuple[str, ...]:
    return f"`{name}{'_total' if kind == 'counter' else ''}`", kind, code(labels), *rest


def sheet_metrics(text: str) -> Iterator[tuple[str, ...]]:
    """`counters` and `gauges` have the labels of the last list of pairs that precedes them."""
    for found in re.finditer(r'\b(counter|gauge)(s?)[( ]\s*"(\w+)",?\s+"(.*?)"', text):
        kind, has_labels, name, meaning = found.groups()
        lists = re.findall(r'\[(\("\w+",.*?|)]', text[: found.start()], re.DOTALL)
        labels = re.findall(r'\("(\w+)",', lists[-1]) if has_labels else []
        yield metric(name, kind, labels, meaning)


def control_metrics(text: str) -> Iterator[tuple[str, ...]]:
    for roles, body in re.findall(r"(Role::.*) => {\n([^}]*)}", block(text, "metrics!")):
        served_by = ", ".join(re.findall(r"Role::(\w+)", roles)).lower()
        declared = re.findall(r"/// (.*)\n *(\w+): (?:Family<(\w+), )?(\w+)", body)
        for meaning, name, by, kind in declared:
            labels = re.findall(r"(\w+): ", block(text, f"struct {by}"))
            yield metric(f"sidelane_control_{name}", kind.lower(), labels, served_by, meaning)


def metrics() -> Parts:
    for name, path in (("process", PROCESS_METRICS), ("dataplane", DATAPLANE_METRICS)):
        yield name, table("Metric | Type | Labels | Meaning", sheet_metrics(source(path)))
    rows = control_metrics(source(CONTROL_METRICS))
    yield "control", table("Metric | Type | Labels | Roles | Meaning", rows)


def drops() -> Parts:
    listed = block(source(DROP_REASONS), "drop_reasons!")
    found = re.findall(PREAMBLE + r' *\w+ = "(\w+)":\s+"(.*)",', listed, re.MULTILINE)
    if len(found) != listed.count(" = "):
        sys.exit(f"error: a reason in {DROP_REASONS} is not written like the others; make it so")
    rows = ((f"`{name}`", meaning, comment(remedy)) for remedy, name, meaning in found)
    yield "reasons", table("Reason | Meaning | What to do", rows)


def fill(page: str, text: str, parts: dict[str, str]) -> str:
    marked = r"(<!-- begin (.*) -->\n)(?s:.*?)(<!-- end \2 -->)"
    for name in parts.keys() ^ {found[2] for found in re.finditer(marked, text)}:
        remedy = "add" if name in parts else "remove"
        sys.exit(f"error: {remedy} `<!-- begin {name} -->` and `<!-- end {name} -->` in {page}")
    return re.sub(marked, lambda found: found[1] + parts[found[2]] + found[3], text)


def main() -> None:
    stale: list[str] = []
    pages = {"commands": commands, "configuration": keys, "metrics": metrics, "drops": drops}
    for name, parts in pages.items():
        page = f"docs/reference/{name}.md"
        old = (ROOT / page).read_text()
        new = fill(page, old, dict(parts()))
        if sys.argv[1:] == ["--check"]:
            stale += difflib.unified_diff(old.splitlines(True), new.splitlines(True), page, n=0)
        else:
            (ROOT / page).write_text(new)
    if stale:
        sys.exit("".join(stale) + "error: the manual differs from the code; run scripts/reference")


if __name__ == "__main__":
    main()
