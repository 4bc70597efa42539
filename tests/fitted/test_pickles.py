"""A model's pickle holds the versioned format. `tests/released` has those of the last release."""

import copy
import io
import pickle
import shutil

import pytest

import ldr
from ldr.fitted import format
from tests.fitted.test_version_1 import SAVED, rows
from tests.support import fitted, table


class Watching(pickle.Unpickler):
    def find_class(self, module, name):
        self.names.add(f"{module}.{name}")
        return super().find_class(module, name)


@pytest.mark.parametrize("kind", ["binary", "numeric_soft", "wide", "images"])
def test_it_names_no_class_of_the_package_and_needs_no_file(kind):
    model = ldr.load(shutil.copytree(SAVED / kind, "run"), solver="torch")
    expected, data = model.predict(rows(kind)), pickle.dumps(model)
    shutil.rmtree("run")
    reader = Watching(io.BytesIO(data))
    reader.names = set()
    again = reader.load()
    assert reader.names == {"ldr._unpickle"}
    assert again.predict(rows(kind)).equals(expected) and again.settings == model.settings
    assert again.network.inference.solver == "torch"


def test_a_copy_of_an_adapted_model_keeps_its_report():
    new = table(tasks=14, seed=1)
    adapted = fitted().adapt(new)
    again = copy.deepcopy(adapted)
    assert again.report.equals(adapted.report) and again.predict(new).equals(adapted.predict(new))
    assert set(again.adapt(new).report["status"]) == {"unchanged"}


def test_one_from_a_later_release_is_refused(monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(format, "VERSION", 99)
        data = pickle.dumps(fitted())
    with pytest.raises(ldr.LDRError, match=r"format version 99.*Upgrade"):
        pickle.loads(data)
