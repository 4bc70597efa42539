"""The manual's examples run, and its links lead somewhere."""

import re
import shlex
from pathlib import Path

import pytest

from ldr.cli import main
from ldr.training import defaults
from tests.support import ROOT, table

PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]


@pytest.mark.filterwarnings("ignore::UserWarning", "ignore::FutureWarning")
@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_a_page(page, monkeypatch):
    text = page.read_text(encoding="utf-8")
    for link in re.findall(r"\]\(([^)#:]+)[)#]", text):
        assert (page.parent / link).exists(), link

    monkeypatch.setattr(defaults, "steps", lambda *_: 3)
    table().to_csv("tasks.csv", index=False)
    table(seed=1).to_csv("new_rows.csv", index=False)
    table(tasks=14).to_csv("all_rows.csv", index=False)
    names = {"task": "hospital", "label": "died", "x2": "age (years)"}
    table().rename(columns=names).assign(ward=3, notes="").to_csv("patients.csv", index=False)
    scope = {}
    for language, block in re.findall(r"```(\w+)\n(.*?)```", text, re.DOTALL):
        if language == "python":
            exec(re.sub(r"max_steps=\d+", "max_steps=3", block), scope)
        elif language == "yaml":
            Path(block.splitlines()[0].removeprefix("# ")).write_text(block)
        for line in block.replace("\\\n", "").splitlines() if language == "bash" else ():
            if line.startswith("ldr ") and "--help" not in line:
                assert main(shlex.split(line, comments=True)[1:]) == 0, line
