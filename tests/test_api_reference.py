"""docs/api.md is what the docstrings say, and lists what is public and nothing else."""

import json
import re

import pytest

import ldr
from scripts import api_reference
from tests.support import ROOT


@pytest.fixture(scope="module")
def page():
    return api_reference.page()


def test_the_page_is_up_to_date(page):
    is_current = api_reference.PAGE.read_text(encoding="utf-8") == page
    assert is_current, "docs/api.md is stale. Run `python scripts/api_reference.py`."


def test_it_has_every_call_of_the_last_release(page):
    released = json.loads((ROOT / "tests/released/d284daf/signatures.json").read_text())
    headings = re.findall(r"^#+ `(?:ldr\.)?(.+)`$", page, re.MULTILINE)
    assert {name for name in released if not name.startswith("theory.")} <= set(headings)


def test_it_has_fields_and_properties_but_no_hooks_or_internals():
    names = [name for name, *_ in api_reference.members(ldr.LDRModule)]
    assert {"convergence", "fitted", "forward"} <= set(names)
    assert not {"training_step", "setup", "steady", "_run"} & set(names)


def test_arguments_become_a_list():
    docstring = "Add.\n\nArgs:\n    x: A long\n        line: still x.\n    y: Another."
    expected = "Add.\n\nArguments:\n\n- `x`: A long line: still x.\n- `y`: Another."
    assert api_reference.markdown(docstring) == expected


@pytest.mark.parametrize("name", ldr.__all__)
def test_a_public_name_is_offered_and_can_be_imported(name):
    assert name in dir(ldr)
    assert getattr(ldr, name).__name__.removeprefix("ldr.") == name
