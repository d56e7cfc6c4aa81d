"""The examples in docs/guides."""

import re

from . import ROOT

GUIDES = ROOT / "docs/guides"


def blocks(guide: str, language: str) -> list[str]:
    page = (GUIDES / f"{guide}.md").read_text()
    return re.findall(rf"^```{language}\n(.*?)^```", page, re.DOTALL | re.MULTILINE)
