"""Lists of names and arrays that grow by sharing, held to plain lists and copies."""

import unicodedata

import numpy as np
import pandas as pd

from ldr.data.names import Names
from ldr.patched import PatchedArray


def test_names_that_are_added_in_any_steps_are_found_as_in_one_list(rng):
    every = [f"{i}.0" if i % 3 else f"t{i}" for i in range(300)] + ["7", "8"]
    versions = [Names.of(every[:40])]
    while (count := len(versions[-1])) < len(every):
        versions.append(versions[-1].followed_by(every[count : count + rng.integers(1, 9)]))
    for names in versions:
        known = every[: len(names)]
        assert names.tolist() == known == [names[i] for i in range(len(names))]
        assert names.places(known).tolist() == list(range(len(known)))
        assert names.place("t297") == (297 if len(known) > 297 else -1)
        assert names.place("10.00") == 10 and len(names.runs) <= 9
    assert versions[0].place("7.00") == 7 and versions[-1].place("7.00") == -1  # 7.0, or 7?


def test_an_id_is_found_however_its_accents_are_encoded():
    composed, decomposed = (unicodedata.normalize(form, "Zoë") for form in ("NFC", "NFD"))
    assert Names.of([composed]).place(decomposed) == Names.of([decomposed]).place(composed) == 0
    ids = pd.Index([decomposed, "Zoe"] * 50)
    assert list(Names.of([composed]).respelt(ids)) == [composed, "Zoe"] * 50


def test_a_patched_array_and_all_that_it_was_made_from_equal_their_copies(rng):
    base = rng.random((200, 2))
    versions = [(PatchedArray(base), base.copy())]
    for _ in range(120):
        patched, plain = versions[-rng.integers(1, min(len(versions), 3) + 1)]
        numbers = np.unique(rng.integers(len(plain), size=rng.choice([0, 1, 2, 30])))
        numbers = np.r_[numbers, len(plain) + np.arange(added := rng.integers(3))]
        plain, rows = np.r_[plain, np.zeros((added, 2))], rng.random((len(numbers), 2))
        plain[numbers] = rows
        versions.append((patched.updated(numbers, rows), plain))
        rows[:] = 0  # which are the caller's
    assert {bool(patched.patches) for patched, _ in versions} == {True, False}
    for patched, plain in versions:
        some = rng.integers(len(plain), size=50)
        assert (patched.whole() == plain).all() and (patched.take(some) == plain[some]).all()
