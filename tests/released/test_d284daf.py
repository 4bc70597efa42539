"""What the release d284daf promised, and what it wrote. Never write `d284daf/` again.

signatures.json   each public callable's parameters: the name, the kind and any default
keys.json         each command's settings; those of `train` after the first are differences
*.ckpt, run/      runs that were stopped at step 12 of 20, and one that finished
*.pickle          a model with a custom LDR, one of images, and both estimators
module.pickle     a fitted module that went on from `init`, its data, their answers, and a new one
predictions.csv   of the same runs left to finish, and of the pickles
point/            checkpoints, a pickle and predictions of point estimates, stopped in the same way
"""

import inspect
import json
import pickle
import shutil
from dataclasses import asdict
from operator import attrgetter
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
from torch import nn

import ldr
import ldr.theory
from ldr.cli import main
from ldr.cli.compose import jobs
from tests.fitted import test_version_1
from tests.support import trainer

SAVED = Path(__file__).parent / "d284daf"
SIGNATURES, KEYS = (json.loads((SAVED / f"{x}.json").read_text()) for x in ("signatures", "keys"))
BINARY, NUMERIC, EXPECTED = (
    pd.read_csv(SAVED / f"{name}.csv") for name in ("binary", "numeric", "predictions")
)
# The default is now the likelihood's, which is still 3 for those that were released.
NOW_NONE = {"solver_steps KEYWORD_ONLY 3": "solver_steps KEYWORD_ONLY None"}
# The modules' is still 0, unless `seed_everything` has been called.
GLOBAL_SEED = {"seed KEYWORD_ONLY 0": "seed KEYWORD_ONLY None"}


def described(parameter):
    default = "" if parameter.default is parameter.empty else f" {parameter.default!r}"
    return f"{parameter.name} {parameter.kind.name}{default}"


def custom():
    return nn.Sequential(nn.Linear(5, 3), nn.BatchNorm1d(3), nn.Tanh())


def assert_predicts(model, name, rows=BINARY, tolerance=1e-5):
    found = model.predict(rows)["prediction"]
    np.testing.assert_allclose(found, EXPECTED[name], atol=tolerance * EXPECTED[name].std())


@pytest.mark.parametrize("name", SIGNATURES)
def test_every_call_that_worked_still_binds(name):
    now = inspect.signature(attrgetter(name)(ldr)).parameters
    now = {described(p): p for p in now.values() if p.name != "self"}
    changed = NOW_NONE | (GLOBAL_SEED if name.endswith("Module") else {})
    then = [changed.get(parameter, parameter) for parameter in SIGNATURES[name]]
    assert set(then) <= set(now)
    positional = [parameter for parameter in then if " POSITIONAL" in parameter]
    assert positional == list(now)[: len(positional)]
    assert all(now[new].default is not inspect.Parameter.empty for new in set(now) - set(then))


# A recipe is the best known settings for its data. A run of the old one resumes from its config.
RETUNED = {
    "train experiment=fsmol": {
        "data.batch_rows": 2048,
        "data.task_rows": 1024,
        "model.hidden": 1024,
        "hyperposterior.learning_rate": 0.025,
        "trainer.max_steps": 2500,
    }
}


def settings(line):
    command, *words = line.split()
    (job,) = jobs(command, words, False, None, None)
    (flat,) = pd.json_normalize(asdict(job.config)).to_dict("records")
    return json.loads(json.dumps(flat))


@pytest.mark.parametrize("line", KEYS)
def test_every_key_keeps_its_default(line):
    now = settings(line)
    if line == "train":
        now["posterior.solver_steps"] = now["posterior.solver_steps"] or 3
    expected = KEYS[line] | RETUNED.get(line, {})
    assert {key: now.get(key, "missing") for key in expected} == expected


@pytest.mark.filterwarnings("error:.*not resumable")
@pytest.mark.parametrize(
    ("name", "rows"), [("tanh", BINARY), ("soft", NUMERIC), ("custom", BINARY)]
)
def test_an_unfinished_checkpoint_resumes(name, rows):
    path, backbone = SAVED / f"{name}.ckpt", custom() if name == "custom" else None
    module, fitter = ldr.LDRModule.load_from_checkpoint(path, backbone=backbone), trainer(20)
    fitter.fit(module, ldr.TaskDataModule(rows), ckpt_path=path, weights_only=True)
    assert fitter.global_step == 20 and module.fitted.settings["solver_steps"] == 3
    assert_predicts(module.fitted, name, rows, tolerance=0.02)


@pytest.mark.parametrize("name", ["tanh", "custom", "frozen"])
def test_an_unfinished_point_estimate_resumes_with_its_moments(name):
    backbones = {"custom": custom(), "frozen": custom().requires_grad_(False).eval()}
    path, backbone = SAVED / "point" / f"{name}.ckpt", backbones.get(name)
    module, fitter = ldr.LDRModule.load_from_checkpoint(path, backbone=backbone), trainer(20)
    fitter.fit(module, ldr.TaskDataModule(BINARY, batch_rows=12), ckpt_path=path, weights_only=True)
    expected = pd.read_csv(SAVED / "point" / "predictions.csv")[name]
    assert fitter.global_step == 20
    np.testing.assert_allclose(module.fitted.predict(BINARY)["prediction"], expected, atol=1e-3)


def test_a_pickled_point_estimate_with_a_backbone_opens_whole():
    module = pickle.loads((SAVED / "point" / "module.pickle").read_bytes())
    expected = pd.read_csv(SAVED / "point" / "predictions.csv")["custom"]
    np.testing.assert_allclose(module.fitted.predict(BINARY)["prediction"], expected, atol=1e-5)
    torch.testing.assert_close(
        module.backbone[1][0].weight,
        module.fitted.weights["ldr.module.0.weight"][1],
        atol=1e-3,
        rtol=0,
    )


def test_a_finished_checkpoint_holds_its_model():
    assert_predicts(ldr.LDRModule.load_from_checkpoint(SAVED / "finished.ckpt").fitted, "tanh")


@pytest.mark.parametrize("by_file", [False, True])
def test_an_unfinished_run_resumes_from_its_command_or_its_config(by_file, capsys):
    shutil.copytree(SAVED / "run", "run")
    shutil.copy(SAVED / "binary.csv", ".")
    words = (
        "data.path=binary.csv model.hidden=3 model.features=2 hyperposterior.draws=2 "
        "hyperposterior.chains=1 trainer.max_steps=20 trainer.accelerator=cpu out=run"
    )
    words = "--config-dir run --config-name config" if by_file else words
    assert main(["train", *words.split(), "resume=true"]) == 0
    assert "from step 12 of 20" in capsys.readouterr().out
    assert_predicts(ldr.load("run"), "command", tolerance=0.02)


def test_a_gaussian_run_that_auto_began_goes_on_as_one(capsys):
    fitter, module = (
        trainer(20),
        ldr.LDRModule(**torch.load(SAVED / "soft.ckpt")["hyper_parameters"]),
    )
    fitter.fit(module, NUMERIC, ckpt_path=SAVED / "soft.ckpt", weights_only=True)
    assert_predicts(module.fitted, "soft", NUMERIC, tolerance=0.02)

    words = ["train", f"data.path={SAVED / 'numeric.csv'}", "trainer.max_steps=4", "out=run"]
    assert main([*words, "likelihood=gaussian"]) == 0 and main([*words, "resume=true"]) == 0
    assert "from step 4 of 4" in capsys.readouterr().out
    assert ldr.load("run").schema.likelihood.name == "gaussian"


def test_a_setting_that_a_run_did_not_record_had_its_default(capsys):
    shutil.copytree(SAVED / "run", "run")
    shutil.copy(SAVED / "binary.csv", ".")
    checkpoint = next(Path("run").rglob("*.ckpt"))
    contents = torch.load(checkpoint)
    (record,) = (x for x in contents.values() if isinstance(x, dict) and "digests" in x)
    assert "  direct_inputs: 48\n" in record["settings"]
    record["settings"] = record["settings"].replace("  direct_inputs: 48\n", "")
    torch.save(contents, checkpoint)
    words = ["train", "--config-dir", "run", "--config-name", "config", "resume=true"]
    assert main([*words, "model.direct_inputs=47"]) == 2
    assert "model.direct_inputs is 47, and was 48" in capsys.readouterr().err
    assert main(words) == 0


def unpickled(name):
    """The released pickle, and that pickled again."""
    first = pickle.loads((SAVED / f"{name}.pickle").read_bytes())
    return first, pickle.loads(pickle.dumps(first))


def test_a_pickled_model_opens_whole():
    for model in unpickled("custom"):
        assert_predicts(model, "custom")
        model.adapt(BINARY.assign(task="new")).save("saved")
        assert len(ldr.load("saved", custom()).tasks) == len(model.tasks) + 1
        data = ldr.TaskDataModule(BINARY, init=model)
        trainer(1).fit(ldr.LDRModule(backbone=custom(), **model.settings), data)
    images = test_version_1.rows("images")
    expected = ldr.load(test_version_1.SAVED / "images").predict(images)
    for model in unpickled("images"):
        pd.testing.assert_frame_equal(model.predict(images), expected)


def test_pickled_estimators_predict_and_are_fitted_again():
    x = BINARY[["task", "x1", "x2", "colour"]]
    for classifier, regressor in zip(unpickled("classifier"), unpickled("regressor"), strict=True):
        np.testing.assert_allclose(classifier.predict_proba(x)[:, 1], EXPECTED["classifier"], 1e-4)
        np.testing.assert_allclose(regressor.predict(x), EXPECTED["regressor"], 1e-5)
        again = regressor.fit(x, NUMERIC["label"]).predict(x)
        np.testing.assert_allclose(again, EXPECTED["regressor"], 1e-3)


def test_a_pickled_module_and_its_data_open_whole():
    rows = BINARY.assign(task=BINARY["task"] + "x")
    for saved in unpickled("module"):
        module, data = saved["module"], saved["data"]
        found = module.fitted.predict(rows)["prediction"]
        np.testing.assert_allclose(found, saved["predictions"], 1e-5)
        curve = data.holdout_curve(module.fitted)["log_loss"]
        np.testing.assert_allclose(curve, saved["holdout_curve"], 1e-3)

        fitter = trainer(2)
        fitter.fit(module, data)
        fitter.save_checkpoint("again.ckpt")
        again = ldr.LDRModule.load_from_checkpoint("again.ckpt", backbone=custom())
        pd.testing.assert_frame_equal(again.fitted.predict(rows), module.fitted.predict(rows))


def test_a_pickled_module_stands_at_its_last_draw():
    module = unpickled("module")[0]["module"]
    weights, draws = module.prior.weights(module.position), module.fitted.weights
    for name in ("ldr.module.0.weight", "ldr.module.1.bias"):
        torch.testing.assert_close(weights[name][0], draws[name][-1].float())


def test_a_module_that_was_pickled_unfitted_trains_as_a_new_one_does():
    old = unpickled("module")[0]["unfitted"]
    new = ldr.LDRModule(hidden=3, features=2, draws=2, chains=1)
    for module in (old, new):
        trainer(4).fit(module, ldr.TaskDataModule(BINARY))
    pd.testing.assert_frame_equal(old.fitted.predict(BINARY), new.fitted.predict(BINARY))
