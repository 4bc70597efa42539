"""What an engineer expects of a LightningModule: optimisers, seeds, loggers and callbacks."""

import copy
from pathlib import Path

import lightning
import numpy as np
import pandas as pd
import pytest
import torch
import yaml
from lightning.pytorch import callbacks
from lightning.pytorch.loggers import CSVLogger
from sklearn.metrics import roc_auc_score
from torch import nn

import ldr
from ldr.nn.prior import ModelPrior
from ldr.training import step
from tests.support import fit, log_loss, table, trainer

FRAME = table()
WATCHED = FRAME.replace("test", "val")
POINT = {"hyperposterior": "point", "chains": 1}


def network():
    torch.manual_seed(1)
    return nn.Sequential(nn.Linear(5, 4), nn.Tanh(), nn.Linear(4, 2))


BACKBONES = pytest.mark.parametrize("backbone", [lambda: None, network], ids=["tanh", "module"])


class Own(ldr.LDRModule):
    def __init__(self, make, **settings):
        super().__init__(**POINT | settings)
        self.save_hyperparameters(ignore=["make", "backbone"])
        self.make = make

    def configure_optimizers(self):
        return self.make(self)


def sgd(module):
    return torch.optim.SGD(module.parameters(), 0.5)


def fitted(module, steps=1, data=None, path=None, **using):
    trainer(steps, **using).fit(module, data or ldr.TaskDataModule(FRAME), ckpt_path=path)
    return module


def parameters(module):
    return {name: x.detach().clone() for name, x in module.named_parameters()}


def predictions(module):
    return module.fitted.predict(FRAME)["prediction"]


def test_a_point_estimate_has_named_parameters_and_the_backbones_own():
    given = network()
    module = fitted(ldr.LDRModule(backbone=given, **POINT), 5)
    own = [f"backbone.{name}" for name, _ in given.named_parameters()]
    assert [*parameters(module)] == ["coordinates.head_mean", "coordinates.head_scales", *own]
    x = torch.randn(7, 5)
    assert module(x).equal(module.backbone(x)) and not module(x).equal(given(x))
    assert module.fitted.weights["ldr.module.0.weight"][0].equal(module.backbone[0].weight)
    assert "coordinates.ldr_weight1" in parameters(fit(FRAME, 1, hyperposterior="point"))
    assert fit(FRAME, 1, chains=3)(x).shape == (7, 3 * 2)


@BACKBONES
def test_your_optimiser_follows_the_gradient_of_the_flat_log_posterior(backbone):
    data = ldr.TaskDataModule(FRAME)
    module = fitted(Own(sgd, backbone=backbone()), 2, data)
    prior = ModelPrior(
        module.architecture_for(data), data.dataset.schema.columns, 12, intercept=data.intercept
    )
    position = prior.initial_position(1, torch.Generator().manual_seed(0))
    # A module's parameters are in their own units, and the coordinates in prior s.d.
    units = prior.table(lambda name, block: block.spread if "module" in name else 1.0)
    for number in range(2):
        gradient = step.log_posterior(
            step.Learner(prior, None), position, data.stream.batch(number)
        )[1]
        position = position + 0.5 * prior.optimisable * gradient / 180 / units**2
    torch.testing.assert_close(module.fitted.weights, prior.weights(position))


def test_your_scheduler_penalty_and_clipping_take_effect():
    def stopping(module):
        optimiser = sgd(module)
        scheduler = torch.optim.lr_scheduler.LambdaLR(optimiser, lambda step: step < 2)
        return {
            "optimizer": optimiser,
            "lr_scheduler": {"scheduler": scheduler, "interval": "step"},
        }

    two = parameters(fitted(Own(sgd), 2))
    torch.testing.assert_close(parameters(fitted(Own(stopping), 9)), two)

    class Penalised(Own):
        def training_step(self, batch, batch_idx):
            return super().training_step(batch, batch_idx) + self.coordinates.head_mean.sum()

    start = parameters(fitted(Own(lambda module: torch.optim.SGD(module.parameters(), 0.0))))
    one, penalised = parameters(fitted(Own(sgd))), parameters(fitted(Penalised(sgd)))
    torch.testing.assert_close(
        penalised["coordinates.head_mean"], one["coordinates.head_mean"] - 0.5
    )
    clipped = parameters(fitted(Own(sgd), gradient_clip_val=0.01))
    moved = torch.cat([(clipped[name] - start[name]).flatten() for name in start])
    assert moved.norm().item() == pytest.approx(0.5 * 0.01, rel=1e-3)


@BACKBONES
@pytest.mark.parametrize("make", [sgd, ldr.LDRModule.configure_optimizers], ids=["sgd", "default"])
def test_accumulating_a_pass_is_one_batch_of_it_all_and_resumes(make, backbone):
    def run(rows, **using):
        data = ldr.TaskDataModule(FRAME, batch_rows=rows)
        return fitted(Own(make, backbone=backbone()), 4, data, **using)

    keeper = callbacks.ModelCheckpoint("saved", "{step}", every_n_train_steps=2, save_top_k=-1)
    parts = run(45, accumulate_grad_batches=4, callbacks=[keeper], enable_checkpointing=True)
    torch.testing.assert_close(parameters(parts), parameters(run(180)), atol=1e-4, rtol=0)
    resumed = run(45, accumulate_grad_batches=4, path="saved/step=2.ckpt")
    assert predictions(resumed).equals(predictions(parts))


def test_the_default_optimiser_takes_a_scheduler_a_new_rate_and_a_subclasss_parameters():
    class Extra(ldr.LDRModule):
        def __init__(self):
            super().__init__(**POINT)
            self.extra = nn.Parameter(torch.zeros(()))

        def training_step(self, batch, batch_idx):
            return super().training_step(batch, batch_idx) + (self.extra - 0.1) ** 2

    assert fitted(Extra(), 60).extra.item() == pytest.approx(0.1, abs=0.01)

    def halved(module):
        optimiser = ldr.LDRModule.configure_optimizers(module)
        return [optimiser], [torch.optim.lr_scheduler.LambdaLR(optimiser, lambda epoch: 0.5)]

    slower = fitted(ldr.LDRModule(learning_rate=0.025, **POINT), 5)
    torch.testing.assert_close(parameters(fitted(Own(halved), 5)), parameters(slower))
    slower.trainer.save_checkpoint("five.ckpt")
    still = fitted(ldr.LDRModule(learning_rate=0.0, **POINT), 9, path="five.ckpt")
    torch.testing.assert_close(parameters(still), parameters(slower))


def test_a_run_that_nothing_watches_skips_autograd_and_ends_the_same():
    class Watcher(lightning.Callback):
        def on_after_backward(self, trainer, module):
            self.gradient = module.coordinates.head_mean.grad

    class Losses(lightning.Callback):
        def on_train_batch_end(self, trainer, module, outputs, *_):
            losses[module.automatic_optimization].append(outputs["loss"])
            if trainer.global_step == 4:
                trainer.save_checkpoint(f"{module.automatic_optimization}.ckpt")

    losses, watcher = {True: [], False: []}, Watcher()
    watched = fitted(ldr.LDRModule(**POINT), 9, callbacks=[watcher, Losses()])
    others = [fitted(ldr.LDRModule(**POINT), 9, callbacks=[Losses()])]
    others += [fitted(ldr.LDRModule(**POINT), 9, path="True.ckpt")]
    others += [fitted(ldr.LDRModule(**POINT), 9, path="False.ckpt", callbacks=[watcher])]
    torch.testing.assert_close(losses[True], losses[False])
    assert watcher.gradient.any() and len(losses[False]) == 9
    for other in others:
        assert other.automatic_optimization and other.global_step == 9
        torch.testing.assert_close(parameters(other), parameters(watched))


def test_a_subclass_that_returns_nothing_still_trains():
    class Released(ldr.LDRModule):
        def training_step(self, batch):
            super().training_step(batch)

    class PassesItOn(ldr.LDRModule):
        def training_step(self, batch, batch_idx):
            return super().training_step(batch, batch_idx)

    for settings in (POINT, {}):
        kinds = ldr.LDRModule, Released, PassesItOn
        wanted, *found = (parameters(fitted(kind(**settings), 5)) for kind in kinds)
        torch.testing.assert_close(found, [wanted] * 2)


def test_frozen_coordinates_stay():
    class Freezing(lightning.Callback):
        def on_fit_start(self, trainer, module):
            module.coordinates.head_mean.requires_grad_(False)

    module = fitted(ldr.LDRModule(**POINT), 5, callbacks=[Freezing()])
    assert not module.coordinates.head_mean.any() and module.coordinates.head_scales.any()


@pytest.mark.parametrize("make", [sgd, ldr.LDRModule.configure_optimizers], ids=["sgd", "default"])
def test_a_failed_batch_spoils_no_weight_and_lasting_failure_stops_the_run(make, monkeypatch):
    real, failing = step.log_posterior, iter([False, True] + [False] * 8 + [True] * 99)

    def poisoned(*arguments):
        value, gradient, diagnostics = real(*arguments)
        evidence = diagnostics.evidence * (torch.nan if next(failing) else 1)
        return value + 0 * evidence, gradient, diagnostics._replace(evidence=evidence)

    monkeypatch.setattr(step, "log_posterior", poisoned)
    assert predictions(fitted(Own(make), 10)).notna().all()
    with pytest.raises(ldr.LDRError, match="not finite"):
        fitted(Own(make), 99)


def with_scheduler(module):
    optimiser = ldr.LDRModule.configure_optimizers(module)
    return [optimiser], [torch.optim.lr_scheduler.StepLR(optimiser, 1)]


class SetsTheRate(lightning.Callback):
    def on_train_batch_start(self, trainer, *_):
        trainer.optimizers[0].param_groups[0]["lr"] = 1.0


class ReturnsALoss(ldr.LDRModule):
    def training_step(self, batch, batch_idx):
        return super().training_step(batch, batch_idx) + self.position.square().sum()


class Freezes(lightning.Callback):
    def on_train_batch_start(self, trainer, module, *_):
        next(module.backbone.parameters()).requires_grad_(False)


class AddsALoss(ldr.LDRModule):
    def training_step(self, batch, batch_idx):
        self.manual_backward(self.position.sum())
        super().training_step(batch, batch_idx)


@pytest.mark.parametrize(
    ("module", "using", "message"),
    [
        (Own(sgd, hyperposterior="sampled"), {}, "no optimiser or scheduler"),
        (Own(with_scheduler, hyperposterior="sampled"), {}, "no optimiser or scheduler"),
        (ldr.LDRModule(), {"gradient_clip_val": 1.0}, "Clipped"),
        (ldr.LDRModule(), {"accumulate_grad_batches": 2}, "cannot accumulate"),
        (ldr.LDRModule(), {"callbacks": [SetsTheRate()]}, "own step size"),
        (AddsALoss(), {}, "no loss"),
        (ReturnsALoss(), {}, "no loss"),
        (ldr.LDRModule(), {"callbacks": [callbacks.WeightAveraging()]}, "follow WeightAveraging"),
        (ldr.LDRModule(backbone=network()), {"callbacks": [Freezes()]}, "cannot be frozen"),
    ],
)
def test_the_sampler_refuses_what_it_cannot_honour(module, using, message):
    with pytest.raises(ldr.LDRError, match=f"{message}.*hyperposterior='point'"):
        fitted(module, **using)


def test_the_sampler_is_the_optimiser_that_moves_the_weights():
    moves = []

    def hooked(module):
        sampler = ldr.LDRModule.configure_optimizers(module)
        sampler.register_step_post_hook(lambda *_: moves.append(module.position.sum().item()))
        return sampler

    fitted(Own(hooked, hyperposterior="sampled"), 5)
    assert len(set(moves)) == 5


def test_an_optimiser_of_the_backbone_that_was_given_is_refused():
    given = network()
    with pytest.raises(ldr.LDRError, match=r"self\.backbone\.parameters"):
        fitted(Own(lambda _: torch.optim.SGD(given.parameters(), 0.1), backbone=given))


def test_only_your_own_optimiser_can_do_without_an_end():
    endless = {"max_epochs": -1, "max_time": {"milliseconds": 1}}
    assert predictions(fitted(Own(sgd), -1, **endless)).notna().all()
    with pytest.raises(ldr.LDRError, match="needs an end"):
        fitted(ldr.LDRModule(**POINT), -1, **endless)


def test_a_backbone_that_is_not_passed_on_is_refused():
    module = ldr.LDRModule()
    module.backbone = network()
    with pytest.raises(ldr.LDRError, match="Pass your backbone on"):
        fitted(module)


def test_the_seed_follows_seed_everything_unless_it_is_given(monkeypatch):
    for name in ("PL_GLOBAL_SEED", "PL_SEED_WORKERS"):
        monkeypatch.setenv(name, "0")  # which is undone afterwards
    sizes = {"batch_rows": 60}
    seven = predictions(fit(FRAME, 9, sizes | {"seed": 7}, seed=7))
    zero = predictions(fit(FRAME, 9, sizes))
    lightning.seed_everything(7)
    assert predictions(fit(FRAME, 9, sizes)).equals(seven) and not seven.equals(zero)
    assert predictions(fit(FRAME, 9, sizes | {"seed": 0}, seed=0)).equals(zero)


def test_hyperparameters_reach_loggers():
    fit(FRAME, 1, using={"logger": CSVLogger("logs", "", "")}, covariance="full")
    logged = yaml.safe_load(Path("logs/hparams.yaml").read_text())
    assert logged["covariance"] == "full" and logged["seed"] == 0 and logged["draws"] == 4


@pytest.mark.parametrize("numeric", [False, True])
def test_auc_and_rmse_are_those_of_the_predictions(numeric):
    frame = table(numeric=numeric).replace("test", "val")
    module = fit(frame, 20, {"batch_rows": 40}, {"val_check_interval": 20}, hyperposterior="point")
    during, rows = dict(module.trainer.callback_metrics), frame.query("split == 'val'")
    found = module.fitted.predict(rows)["prediction"]
    rmse = np.sqrt(np.mean((found - rows["label"]) ** 2))
    name, wanted = (
        ("val/rmse", rmse) if numeric else ("val/auc", roc_auc_score(rows["label"], found))
    )
    (after,) = trainer(1).validate(module, frame, verbose=False)
    assert after[name] == pytest.approx(wanted) and during[name] == pytest.approx(wanted, rel=1e-4)


@pytest.mark.parametrize("settings", [{}, POINT], ids=["sampled", "point"])
def test_the_best_checkpoint_predicts_and_changes_no_result(settings):
    best = callbacks.ModelCheckpoint("saved", monitor="val/log_loss", mode="max")  # an early one
    using = {"callbacks": [best], "enable_checkpointing": True, "val_check_interval": 10}
    settings = settings | {"backbone": "mlp"}
    module = fit(WATCHED, 40, using=using, **settings)
    assert predictions(module).equals(predictions(fit(WATCHED, 40, **settings)))
    early = ldr.LDRModule.load_from_checkpoint(best.best_model_path)
    assert "step=40" not in best.best_model_path and log_loss(early.fitted, FRAME) < 0.69


@pytest.mark.parametrize(("stop", "warning"), [(20, "none of"), (200, "understate"), (400, None)])
def test_early_stopping_leaves_several_draws(stop, warning, caplog):
    stopper = callbacks.EarlyStopping("val/auc", mode="max", stopping_threshold=0.0)
    using = {"callbacks": [stopper], "val_check_interval": stop, "check_val_every_n_epoch": None}
    module = fit(WATCHED, 100_000, using=using, draws=8)
    draws = module.fitted.weights["head.mean"]
    assert module.global_step == stop and len(draws.unique(dim=0)) == 8
    assert warning in caplog.text if warning else "burn-in" not in caplog.text
    if stop > 130:  # where Adam ends in a run of the usual length
        whole = fit(WATCHED, 1300, draws=8).fitted.weights["head.mean"]
        assert draws.std(0).mean() > 0.5 * whole.std(0).mean()


class Builder(ldr.LDRModule):
    def __init__(self, width=4, **settings):
        backbone = nn.Sequential(nn.Linear(5, width), nn.Tanh())
        super().__init__(backbone=backbone, posterior="laplace", **settings)


@pytest.mark.parametrize("settings", [{"draws": 2}, POINT], ids=["sampled", "point"])
def test_a_subclass_that_builds_its_backbone_reloads(settings):
    module = fitted(Builder(width=3, **settings), 4)
    module.trainer.save_checkpoint("last.ckpt")
    again = Builder.load_from_checkpoint("last.ckpt", weights_only=True)
    assert predictions(again).equals(predictions(module)) and again.hparams == module.hparams


class Namesakes(ldr.LDRModule):
    def __init__(self, encoder, backbone="Tanh", hidden=(3, 3), learning_rate=0.0):
        layers = encoder, getattr(nn, backbone)()
        super().__init__(backbone=nn.Sequential(*layers), learning_rate=0.05, **POINT)


def test_a_subclasss_arguments_may_be_modules_and_may_have_the_names_of_settings():
    module = fitted(Namesakes(network(), "ReLU"), 5)
    plain = fitted(ldr.LDRModule(backbone=nn.Sequential(network(), nn.ReLU()), **POINT), 5)
    module.trainer.save_checkpoint("last.ckpt")
    again = Namesakes.load_from_checkpoint("last.ckpt", encoder=network(), weights_only=True)
    assert predictions(plain).equals(predictions(module)) and again.hparams["hidden"] == (3, 3)
    assert predictions(again).equals(predictions(module))


def test_the_model_and_the_best_checkpoint_have_the_averaged_weights():
    best = callbacks.ModelCheckpoint("saved", monitor="val/log_loss")
    using = {"callbacks": [callbacks.WeightAveraging(), best], "enable_checkpointing": True}
    data, plain = ldr.TaskDataModule(WATCHED), fitted(Own(sgd, backbone=network()), 6)
    module = fitted(Own(sgd, backbone=network()), 6, data, val_check_interval=3, **using)
    weight = module.fitted.weights["ldr.module.0.weight"][0]
    assert weight.equal(module.backbone[0].weight) and not weight.equal(plain.backbone[0].weight)
    kept = Own.load_from_checkpoint(best.best_model_path, make=sgd, backbone=network())
    assert log_loss(kept.fitted, FRAME) == pytest.approx(best.best_model_score.item(), rel=1e-4)


def test_lightnings_backbone_finetuning_unfreezes_the_backbone():
    def of_the_heads(module):
        return torch.optim.SGD(module.coordinates.parameters(), 0.1)

    for steps, moved in ((5, False), (105, True)):
        using = {"callbacks": [callbacks.BackboneFinetuning(unfreeze_backbone_at_epoch=1)]}
        module = fitted(Own(of_the_heads, backbone=network()), steps, **using)
        assert module.backbone[0].weight.equal(network()[0].weight) != moved


def test_parameters_can_be_frozen_and_unfrozen_during_a_run():
    class Unfreezing(lightning.Callback):
        def on_train_batch_start(self, trainer, module, batch, index):
            module.backbone[0].requires_grad_(False)
            module.backbone[2].requires_grad_(index > 2)

    module = fitted(ldr.LDRModule(backbone=network(), **POINT), 6, callbacks=[Unfreezing()])
    module.fitted.save("run")
    assert module.backbone[0].weight.equal(network()[0].weight)
    assert not module.backbone[2].weight.equal(network()[2].weight)
    assert ldr.load("run", network()).predict(FRAME)["prediction"].equals(predictions(module))


@BACKBONES
@pytest.mark.parametrize(("first", "then"), [("point", "sampled"), ("sampled", "point")])
def test_a_run_goes_on_under_the_other_hyperposterior(first, then, backbone):
    module, x = (
        ldr.LDRModule(backbone=backbone(), hyperposterior=first, chains=2),
        torch.randn(3, 5),
    )
    fitted(module, 60).trainer.save_checkpoint("last.ckpt")
    features = module(x)
    loaded = ldr.LDRModule.load_from_checkpoint(
        "last.ckpt", backbone=backbone(), hyperposterior=then
    )
    torch.testing.assert_close(loaded(x), features)
    continued = ldr.LDRModule(backbone=backbone(), hyperposterior=then, chains=2)
    fitted(continued, 1, ldr.TaskDataModule(FRAME, init=module.fitted))
    torch.testing.assert_close(continued(x), features)

    assert fitted(loaded, 64, path="last.ckpt").global_step == 64
    module.hparams["hyperposterior"] = then
    assert log_loss(fitted(module, 100).fitted, FRAME) < 0.6
    assert module.fitted.settings["hyperposterior"] == then


def test_a_tuned_backbone_is_saved_once_and_remembers_absent_tasks():
    wide = nn.Sequential(nn.Linear(5, 400), nn.Tanh(), nn.Linear(400, 400), nn.Linear(400, 2))
    fitted(ldr.LDRModule(backbone=wide, **POINT), 3).fitted.save("run")
    size = sum(path.stat().st_size for path in Path("run/model").iterdir())
    assert size < 1.05 * sum(x.nbytes for x in wide.parameters())

    earlier = fitted(ldr.LDRModule(backbone=network(), **POINT), 150).fitted
    saved, others = (
        earlier.laplace_prior(),
        table(4, seed=1).assign(task="new", label=lambda x: 1 - x["label"]),
    )
    forgetful = copy.copy(earlier)
    vars(forgetful)["laplace_prior"] = {
        k: x * ("information.ldr" not in k) for k, x in saved.items()
    }.copy
    distances = []
    for init in (earlier, forgetful):
        later = fitted(ldr.LDRModule(**POINT), 100, ldr.TaskDataModule(others, init=init)).fitted
        name = "ldr.module.0.weight"
        distances.append((later.weights[name] - earlier.weights[name]).norm())
    assert distances[0] < 0.8 * distances[1]


@pytest.mark.parametrize("precision", ["64-true", "bf16-mixed"])
def test_a_tuned_backbone_finds_the_same_weights_in_other_precisions(precision):
    plain, other = (
        predictions(fitted(ldr.LDRModule(backbone=network(), **POINT), 30, precision=each))
        for each in ("32-true", precision)
    )
    pd.testing.assert_series_equal(plain, other, atol=0.02)
