"""The lint that keeps a crate's modules in layers."""

import subprocess
import sys

import pytest

from rig import ROOT

LIB = "mod high;\nmod low;\npub use high::{Top, inner::Deep};\n"


@pytest.mark.parametrize(
    ("low", "is_cycle"),
    [
        ("use crate::high::Top;", True),
        ("use crate::{\n    low::{a, b},\n    high::Top,\n};", True),
        ("use super::high;", True),
        ("use crate::Deep;", True),
        ("fn f() { g(crate::high::f(), 1); }", True),
        ("use crate::{low::{high, b}};", False),
        ('// crate::high\nconst S: &str = "crate::high";', False),
        ("#[cfg(test)]\nmod tests {\n    use crate::high::Top;\n}\n", False),
    ],
)
def test_a_use_of_a_higher_module_is_found(tmp_path, low, is_cycle):
    (tmp_path / "high").mkdir()
    sources = {
        "lib.rs": LIB,
        "low.rs": low,
        "high/mod.rs": "pub mod inner;",
        "high/inner.rs": "use super::super::low;",
    }
    for name, text in sources.items():
        (tmp_path / name).write_text(text)
    command = [sys.executable, ROOT / "scripts/module_cycles.py", tmp_path / "lib.rs"]
    done = subprocess.run(command, capture_output=True, text=True)
    assert (done.returncode, "low uses high in" in done.stdout) == (is_cycle, is_cycle)
