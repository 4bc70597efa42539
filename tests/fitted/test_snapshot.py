"""A model and its files: what may happen to them while it is loaded, saved and used."""

import copy
import gc
import os
import shutil
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from pathlib import Path

import pytest

import ldr
from ldr.fitted import snapshot
from ldr.nn import store
from tests.processes import CHANGES, Child, Stepped
from tests.support import fit, fitted, table

FRAME = table()
on_linux = pytest.mark.skipif(not Path("/proc/self/fd").exists(), reason="reads /proc")


@pytest.fixture(scope="module")
def models():
    """Two of the same sizes, each with several files of heads."""
    old = fitted()
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(store, "_CHUNK_BYTES", 3000)
        old = replace(old, heads=store.HeadStore.holding(old.network, old.heads.chunks[0]()))
    return old, old.adapt(table(seed=1))


@pytest.fixture(autouse=True)
def _saved(models, _own_folder_and_seed):
    for model, folder in zip(models, ("live", "new"), strict=True):
        model.save(folder)


def same(one, other):
    return one.predict(FRAME).equals(other.predict(FRAME))


def as_if(kind, monkeypatch):
    if kind != "small":
        monkeypatch.setattr(snapshot, "_SMALL_BYTES", 0)
    if kind == "large on Windows":
        monkeypatch.delattr(os, "pread")


FATES = {
    "overwritten": lambda: shutil.copytree("new/model", "live/model", dirs_exist_ok=True),
    "truncated": lambda: [os.truncate(path, 0) for path in Path("live/model").iterdir()],
    "replaced": lambda: ldr.load("new").save("live"),
    "deleted": lambda: shutil.rmtree("live"),
}
SURVIVED = {"small": set(FATES), "large": {"replaced", "deleted"}, "large on Windows": set()}


def through_every_fate(kind):
    as_if(kind, pytest.MonkeyPatch())
    shutil.copytree("live", "old")
    old = ldr.load("old")
    for name, fate in FATES.items():
        shutil.copytree("old", "live", dirs_exist_ok=True)
        fresh, used = ldr.load("live"), ldr.load("live")
        used.predict(FRAME)
        fate()
        assert same(used, old), name
        if name in SURVIVED[kind]:
            assert same(fresh.adapt(FRAME[:5]), old.adapt(FRAME[:5])), name
            fresh.save("again")
            assert same(ldr.load("again"), old), name
        else:
            with pytest.raises(ldr.LDRError, match=r"heads-0.*Load the model again"):
                fresh.predict(FRAME)


@pytest.mark.parametrize("kind", SURVIVED)
def test_a_loaded_model_gives_its_old_answers_or_an_error(kind):
    status, printed = Child(through_every_fate, kind).ended()  # where a SIGBUS would be seen
    assert status == 0, printed


def in_use(folder):
    """The files there that this process has open or mapped."""
    names = [os.path.realpath(link) for link in Path("/proc/self/fd").iterdir()]
    names += Path("/proc/self/maps").read_text().splitlines()
    return [name for name in names if str(Path(folder).resolve()) in name]


@on_linux
@pytest.mark.parametrize("kind", ["small", "large on Windows"])
def test_no_file_stays_open_or_mapped_to_stop_a_save_on_windows(kind, models, monkeypatch):
    as_if(kind, monkeypatch)
    adapted = ldr.load("live").adapt(FRAME[:5])
    assert not in_use("live")
    adapted.save("live")
    assert not in_use("live") and same(adapted, models[0].adapt(FRAME[:5]))


@on_linux
def test_a_large_model_reads_what_it_needs_and_closes_the_rest_with_itself(models, monkeypatch):
    as_if("large", monkeypatch)
    model = ldr.load("live")
    unread = len(in_use("live"))
    model.predict(FRAME[:1])
    model.save("elsewhere")
    assert len(in_use("live")) == unread - 1 >= len(model.heads.chunks)
    heads = copy.deepcopy(model.heads)
    del model
    gc.collect()
    assert not in_use("live") and same(replace(models[0], heads=heads), models[0])

    monkeypatch.setattr(os, "sysconf", lambda _: 0)  # with no descriptors to spare
    model = ldr.load("live")
    assert not in_use("live") and same(model, models[0])


def names(folder):
    return [path.name for path in Path(folder).iterdir()]


def saving(source):
    ldr.load(source).save("live")


def test_at_each_step_of_a_save_a_load_gets_one_model_and_a_kill_would_cost_nothing(models):
    found = []
    for number, _ in enumerate(saver := Stepped(CHANGES, saving, "new")):
        model = ldr.load("live")
        found.append([same(model, each) for each in models].index(True))
        assert same(ldr.load("live/model"), model)
        model.save(left := shutil.copytree("live", f"left-{number}"))
        assert names(left) == ["model"] and same(ldr.load(left), model)
    assert saver.ended()[0] == 0 and found == sorted(found) and set(found) == {0, 1}


def loading():
    ldr.load("live").predict(FRAME).to_csv("answers.csv")


@pytest.mark.parametrize("stop", ["model.json", "heads-00001.safetensors", "weights.safetensors"])
def test_a_load_that_a_save_overtakes_gets_one_whole_model(stop, models):
    loader = Stepped(["open"], loading).until(stop)
    models[1].save("live")
    status, printed = loader.ended()
    assert status == 0, printed
    assert Path("answers.csv").read_text() == models[1].predict(FRAME).to_csv()


def test_a_save_waits_for_another_and_outlives_its_kill(models):
    first = Stepped(CHANGES, saving, "new").until("model")
    with ThreadPoolExecutor() as pool:
        second = pool.submit(models[0].adapt(FRAME[:20].assign(task="more")).save, "live")
        with pytest.raises(TimeoutError):
            second.result(0.2)
        first.kill()
        second.result(60)
    assert "more" in ldr.load("live").tasks.index and names("live") == ["model"]


def test_an_update_is_not_saved_over_one_that_it_never_saw():
    mine, theirs = ldr.load("live/model"), ldr.load("live")
    for name in ("a", "b"):
        theirs = theirs.adapt(FRAME[:20].assign(task=name))
        theirs.save("live")
    late = mine.adapt(FRAME[:20].assign(task="c"))
    with pytest.raises(ldr.LDRError, match=r"has changed since.*overwrite=True"):
        late.save("live")
    assert list(ldr.load("live").tasks.index[-2:]) == ["a", "b"]
    late.save("new")
    late.save("live", overwrite=True)
    assert ldr.load("live").tasks.index[-1] == "c"
    theirs.save("live", overwrite=True)
    mine.save("live")  # going back to a model as it was loaded is no update
    assert same(ldr.load("live"), mine)


def as_a_reader():
    expected = ldr.load("live").predict(FRAME)  # imports, while they can be read
    for path in [Path(), *Path("live").glob("**")]:
        path.chmod(0o555)
    if os.geteuid() == 0:
        os.seteuid(65534)
    assert ldr.load("live").predict(FRAME).equals(expected)
    with pytest.raises(ldr.LDRError, match="Permission denied"):
        ldr.load("live").save("live")
    os.seteuid(os.getuid())
    Path().chmod(0o755)


def test_a_folder_that_cannot_be_written_still_loads():
    status, printed = Child(as_a_reader).ended()
    assert status == 0, printed


def test_a_model_that_was_saved_and_never_loaded_loses_no_update_either():
    model = fit(table(), steps=2).fitted
    model.save("run")
    ldr.load("run").adapt(table().assign(task="theirs")).save("run")
    with pytest.raises(ldr.LDRError, match="has changed since"):
        model.adapt(table().assign(task="ours")).save("run")
