"""`ldr train`."""

import json
import re
import shlex
import time
from collections.abc import Callable
from dataclasses import replace
from datetime import timedelta
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
from lightning import Callback
from lightning.pytorch.callbacks import Timer
from lightning.pytorch.loggers import Logger, TensorBoardLogger
from torch import nn

from ldr import devices, launcher
from ldr.cli import (
    dashboard,
    fitting,
    folders,
    inputs,
    observers,
    resuming,
    summary,
    terminal,
    verbatim,
)
from ldr.cli.compose import to_yaml
from ldr.cli.settings import Train
from ldr.errors import LDRError, check_choice
from ldr.evaluation.scores import Scores, score
from ldr.files import CHECKPOINT, replacing, write_text
from ldr.fitted.format import write_model
from ldr.fitted.model import FittedModel, load
from ldr.inference import kernels
from ldr.progress import Progress
from ldr.settings import check
from ldr.training import defaults, hardware, runner
from ldr.training.checkpoint import AtomicCheckpoint
from ldr.training.datamodule import TaskDataModule
from ldr.training.module import LDRModule

_IN_SAMPLE_ROWS, _IN_SAMPLE_INPUTS, _IN_SAMPLE_PAIRS = 1 << 17, 1 << 25, 1 << 20
_VALIDATIONS = 10


def run(
    config: Train, scored: bool = False, as_written: dict[str, Any] | None = None
) -> float | None:
    """Train, save, score and print a summary. Returns the log loss on any validation rows.

    Args:
        scored: Whether a sweeper minimises the result, so that there must be such rows.
        as_written: The loggers and callbacks, unresolved, for the run's files. Resolved, they might
            hold a password, or make a repeat of this run write in this run's folder.
    """
    out = folders.output_path(config.out, "train")
    if "::" in str(out.resolve()):
        raise LDRError(
            f"Lightning would take the :: in {out.resolve()} for an address. Choose another out."
        )
    train = partial(_train, config, out, scored, as_written or {})
    if launcher.topology().rank:
        return train()
    with folders.held(out):
        free = config.overwrite or config.resume
        folders.check_free(out, free, getattr(config.data, "path", None))
        return train()


def _train(config: Train, out: Path, for_sweeper: bool, as_written: dict[str, Any]) -> float | None:
    started, topology = time.perf_counter(), launcher.topology()
    config = _checked(config, topology)
    backbone = inputs.backbone(config.model.backbone, "model.backbone", config.seed)
    module = _module(config, backbone)
    custom = backbone if isinstance(backbone, nn.Module) else None
    init = load(folders.earlier_run(config.init, out), custom) if config.init else None
    data, built_in = _data(config, init)
    if for_sweeper and "val" not in data.dataset.splits:
        raise LDRError(
            "This sweeper minimises the log loss on validation rows, and the data has none. "
            + observers.ADD_VALIDATION
        )
    if saved := resuming.saved(out) if config.resume else None:
        data.follow(saved.likelihood)
    summary.data(data.dataset, fitting.SOURCES.get(config.data.name))
    sized_for, done = (saved.sized_for, saved.step) if saved else (config.trainer.accelerator, 0)
    config = _resolved(config, out, topology, module, data, sized_for, saved)
    recorded = replace(config, **as_written)
    record = resuming.record(recorded, data.dataset, init, sized_for)
    if saved:
        resuming.check(out, saved.record, record, config, data.dataset)
    if config.resume:
        where = f"from step {done:,} of {config.trainer.max_steps:,}"
        terminal.item("Resuming", where if done else f"{where}, since {out} has no checkpoint")
    end = done if saved and saved.stopped else config.trainer.max_steps
    if saved and resuming.is_finished(out, done, end):
        terminal.item("Run", f"{out} has finished, and is left as it is")
        return _validation_loss(json.loads((out / folders.METRICS).read_bytes()))
    kernels.USED.clear()
    timer = Timer(_duration(config.trainer.max_time), verbose=False)
    callbacks = observers.callbacks(config, out, "val" in data.dataset.held_out)
    callbacks += [timer] if config.trainer.max_time else []
    fit = partial(_fit, config, module, data, record, done, end)
    if topology.rank:  # the first rank writes, scores and speaks for all
        fit([], callbacks)
        return None

    training = folders.training(out, config.overwrite, to_yaml(recorded), config.resume)
    with training, terminal.progress_bars() as bar:
        loggers = observers.loggers(config, out, done)
        module.progress = bar("Solving heads")
        steps = fit(loggers, [runner.Reporting(bar("Training")), *callbacks])
        if (out / folders.MODEL).exists():  # the run stopped later, and it may have been adapted
            terminal.item("Kept", f"the model that is in {out}; the scores are of the trained one")
        else:
            write_model(module.fitted, out)
        table = getattr(config.data, "path", None) or out / folders.BUILT_IN_DATA[config.data.name]
        if built_in is not None:
            _save_data(built_in, Path(table))
        scored = _scores(module.fitted, data, bar)
        first, *others = (scores.overall for scores in scored)
        metrics = {**first, "log_evidence": float(module.fitted.tasks["evidence"].sum())}
        metrics |= {other["split"]: other for other in others}
        metrics["convergence"] = (settled := module.convergence) and settled.to_json()
        curve = None
        if len(data.dataset.holdout):
            curve = data.holdout_curve(module.fitted, bar("New tasks"))
            metrics["holdout"] = json.loads(curve.to_json(orient="records"))
            write_text(out / folders.HOLDOUT, curve.to_csv(index=False, lineterminator="\n"))
        trained = next(iter(data.dataset.splits.values())).table
        dashboard.finish(loggers, recorded, steps, module.fitted, trained, scored, curve, settled)
        # Last, since it marks the run as finished.
        write_text(out / folders.METRICS, json.dumps(metrics, indent=2) + "\n")

    summary.model(module.fitted, config, steps, time.perf_counter() - started)
    if steps != config.trainer.max_steps:
        timed_out = config.trainer.max_time and (timer.time_remaining() or 0) <= 0
        summary.stopped(config, "trainer.max_time" if timed_out else "a callback")
    summary.convergence(settled, config.hyperposterior.name)
    summary.short_run(module.fitted, steps)
    terminal.solver(kernels.USED)
    for overall in (first, *others):
        terminal.scores(overall)
    if curve is not None:
        summary.holdout(curve)
    again = verbatim.escaped(str(out))
    predict = ["ldr", "predict", f"run={again}", f"data.path={table}"]
    own_backbone = terminal.overrides("backbone", config.model.backbone)
    predict += [f"out={again}/predictions.csv", *own_backbone]
    terminal.item("Run", str(out))
    if any(isinstance(logger, TensorBoardLogger) for logger in loggers):
        terminal.item("Curves", shlex.join(["tensorboard", "--logdir", str(out)]))
    if module.fitted.network.sharing.shares and not data.dataset.schema.layout.exclusive:
        explain = ["ldr", "explain", f"run={again}", f"out={again}/explanation", *own_backbone]
        terminal.item("Explain", shlex.join(explain))
    terminal.item("Next", shlex.join(predict))
    return _validation_loss(metrics)


def _validation_loss(metrics: dict[str, Any]) -> float | None:
    """The validation scores come first only if there are no test scores."""
    scores = metrics if metrics.get("split") == "val" else metrics.get("val", {})
    return scores.get("log_loss")


def _duration(text: str | None) -> timedelta | None:
    """Of `trainer.max_time`, whose longest form is Lightning's."""
    if not text:
        return None
    if re.fullmatch(r"(\d{1,6}:){0,3}\d{1,9}(\.\d+)?", text):
        parts = map(float, reversed(text.split(":")))
        units = zip(("seconds", "minutes", "hours", "days"), parts, strict=False)
        if duration := timedelta(**dict(units)):
            return duration
    raise LDRError(
        f"trainer.max_time must be a time above zero, as [[[DD:]HH:]MM:]SS; got {text!r}."
    )


def _checked(config: Train, topology: launcher.Topology) -> Train:
    """With the devices filled in."""
    trainer = config.trainer
    check(trainer, "trainer.")
    _duration(trainer.max_time)
    check_choice("trainer.precision", trainer.precision, hardware.PRECISIONS)
    if trainer.devices not in (None, topology.devices):
        raise LDRError(
            f"trainer.devices is {trainer.devices}, but {topology.launcher} started "
            f"{topology.devices} processes on this machine. Leave it out."
        )
    device = devices.resolve("trainer.accelerator", trainer.accelerator)
    return replace(config, trainer=replace(trainer, accelerator=device, devices=topology.devices))


def _module(config: Train, backbone: nn.Module | str | None) -> LDRModule:
    settings: dict[str, Any] = fitting.module_settings(config) | {"backbone": backbone}
    return LDRModule(cuda_graphs=config.trainer.cuda_graphs, **settings)


def _data(config: Train, init: FittedModel | None) -> tuple[TaskDataModule, Any]:
    """The data, and its rows if they are in no file yet."""
    table, settings, built_in = fitting.data_settings(config)
    data = TaskDataModule(table, init=init, **settings)
    if "val" not in data.dataset.held_out:
        data.monitor = "test"  # for the curve alone: nothing is chosen by it
    return data, built_in


def _save_data(rows: pd.DataFrame | dict[str, Any], path: Path) -> None:
    with replacing(path) as draft, draft.open("wb") as file:
        if isinstance(rows, pd.DataFrame):
            rows.to_parquet(file)
        else:
            np.savez_compressed(file, **rows)


def _resolved(
    config: Train,
    out: Path,
    topology: launcher.Topology,
    module: LDRModule,
    data: TaskDataModule,
    sized_for: str,
    saved: resuming.Saved | None,
) -> Train:
    """The config with everything that was left to the data filled in."""
    network, given = module.architecture_for(data), config.trainer
    data.size_batches(sized_for, network, topology.size)
    steps = given.max_steps
    if given.max_epochs:  # as the Trainer would count them, which then needs only the steps
        data.stream.context = data.stream.context._replace(size=topology.size)
        epochs = given.max_epochs * len(data.stream)
        steps = min(epochs, steps or epochs)
    sizes = data.stream, network, topology.size, sized_for
    if saved and saved.steps == defaults.fewest_steps(*sizes):  # the first release's default
        steps = steps or saved.steps
    steps = steps or defaults.steps(*sizes)
    threads = given.threads or defaults.threads(data.batch_rows, network)
    chains = config.hyperposterior.chains or defaults.chains(data.dataset)
    return replace(
        config,
        out=str(out),
        likelihood=network.likelihood.name,
        data=replace(config.data, batch_rows=data.batch_rows, task_rows=data.task_rows),
        model=replace(config.model, hidden=network.hidden or None, features=network.features),
        posterior=replace(config.posterior, solver_steps=network.inference.steps),
        hyperposterior=replace(config.hyperposterior, chains=chains),
        trainer=replace(given, max_steps=steps, threads=threads),
    )


def _fit(
    config: Train,
    module: LDRModule,
    data: TaskDataModule,
    record: dict[str, Any],
    done: int,
    end: int | None,
    loggers: list[Logger],
    callbacks: list[Callback],
) -> int:
    assert config.out is not None and config.trainer.max_steps is not None
    steps, checkpoint = config.trainer.max_steps, Path(config.out, CHECKPOINT)
    return runner.fit(
        module,
        data,
        config.trainer.threads,
        launcher.topology(),
        checkpoint if done else None,
        accelerator=config.trainer.accelerator,
        precision=config.trainer.precision,
        max_steps=end,
        logger=loggers or False,
        enable_autolog_hparams=False,  # TensorBoard keeps the first table, which would lack scores
        log_every_n_steps=min(steps, 50),
        callbacks=[
            *callbacks,
            AtomicCheckpoint(checkpoint, config.trainer.checkpoint_seconds, record),
        ],
        check_val_every_n_epoch=None,
        val_check_interval=max(steps // _VALIDATIONS, min(steps, 50)),
    )


def _scores(
    model: FittedModel, data: TaskDataModule, bar: Callable[[str], Progress]
) -> list[Scores]:
    """Test scores, then validation scores; or, lacking both, in-sample ones."""
    splits = data.dataset.splits
    held_out = [name for name in ("test", "val") if name in splits]
    if not held_out:
        ((name, rows),) = splits.items()
        # A sample, where encoding the rows again or setting each against every class is costly.
        most = min(_IN_SAMPLE_ROWS, _IN_SAMPLE_INPUTS // max(len(model.schema.owners), 1))
        if model.schema.layout.exclusive:
            most = min(most, _IN_SAMPLE_PAIRS // len(model.tasks))
        splits = {name: rows.where(np.random.default_rng(0).permutation(len(rows)) <= most)}
    return [
        score(model, splits[name], name, not held_out, bar("Scoring"))
        for name in held_out or splits
    ]
