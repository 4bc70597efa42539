"""`ldr train`."""

import json
import logging
import shlex
import time
import warnings
from collections.abc import Callable
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

import pandas as pd
import torch
from lightning import Callback, Trainer
from lightning.pytorch.loggers import TensorBoardLogger
from lightning.pytorch.utilities.exceptions import SIGTERMException

from ldr.cli import folders, summary, terminal
from ldr.cli.compose import to_yaml
from ldr.cli.settings import TableData, Train
from ldr.data.teacher import Teacher
from ldr.errors import LDRError, check_at_least, check_choice
from ldr.evaluation.scores import score
from ldr.files import replacing, write_text
from ldr.fitted.model import FittedModel, Progress
from ldr.training import defaults
from ldr.training.checkpoint import AtomicCheckpoint
from ldr.training.datamodule import TaskDataModule
from ldr.training.module import LDRModule

_VALIDATIONS = 10


def run(config: Train) -> None:
    started = time.perf_counter()
    out = folders.output_path(config.out, "train")
    folders.check_free(out, config.overwrite, getattr(config.data, "path", None))
    check_at_least("trainer.max_steps", config.trainer.max_steps, 1)
    check_choice("trainer.precision", config.trainer.precision, LDRModule.PRECISIONS)
    check_at_least("trainer.threads", config.trainer.threads, 1)
    accelerator = _accelerator(config.trainer.accelerator)
    module = _module(config)
    data, synthetic = _data(config)
    summary.data(data.corpus, "the teacher environment" if synthetic is not None else None)
    config = _resolved(config, out, accelerator, module, data)

    with folders.claimed(out, config.overwrite, to_yaml(config)), terminal.progress_bars() as bar:
        logger = TensorBoardLogger(
            out / folders.EVENTS, name="", version="", default_hp_metric=False
        )
        module.progress = bar("Solving heads")
        _fit(config, module, data, logger, _Progress(bar("Training")))
        module.fitted.save(out)
        if synthetic is not None:
            with replacing(out / folders.TEACHER) as draft:
                synthetic.to_parquet(draft)
        scored = _scores(module.fitted, data, bar)
        metrics = {**scored[0], "log_evidence": float(module.fitted.tasks["evidence"].sum())}
        metrics |= {other["split"]: other for other in scored[1:]}
        write_text(out / folders.METRICS, json.dumps(metrics, indent=2) + "\n")
        _log_results(logger, config, module.fitted, scored)

    summary.model(module.fitted, config, time.perf_counter() - started)
    for overall in scored:
        terminal.scores(overall)
    table = config.data.path if isinstance(config.data, TableData) else out / folders.TEACHER
    predict = ["ldr", "predict", f"run={out}", f"data.path={table}", f"out={out}/predictions.csv"]
    terminal.item("Run", str(out))
    terminal.item("Curves", shlex.join(["tensorboard", "--logdir", str(out)]))
    terminal.item("Next", shlex.join(predict))


def _accelerator(choice: str) -> str:
    check_choice("trainer.accelerator", choice, ("auto", "cpu", "cuda", "gpu"))
    if choice in ("cuda", "gpu") and not torch.cuda.is_available():
        raise LDRError(f"trainer.accelerator={choice}, but torch {torch.__version__} sees no GPU.")
    return "cuda" if choice != "cpu" and torch.cuda.is_available() else "cpu"


def _settings(option: Any) -> dict[str, Any]:
    return {key: value for key, value in asdict(option).items() if key != "name"}


def _module(config: Train) -> LDRModule:
    arguments = _settings(config.model)
    for group in ("posterior", "hyperposterior", "sharing"):
        option = getattr(config, group)
        arguments |= {group: option.name, **_settings(option)}
    return LDRModule(seed=config.seed, **arguments)


def _data(config: Train) -> tuple[TaskDataModule, pd.DataFrame | None]:
    """The data, and the table behind it if it is synthetic."""
    settings = _settings(config.data)
    shared = {key: settings.pop(key) for key in ("batch_rows", "task_rows")}
    shared |= {"likelihood": config.likelihood, "seed": config.seed}
    if isinstance(config.data, TableData):
        data, table = TaskDataModule(settings.pop("path"), **settings, **shared), None
    else:
        table, truth = Teacher(**settings).sample(config.seed)
        data = TaskDataModule(table, **shared)
        table = table.assign(true_probability=truth)
    if "val" not in data.corpus.held_out:
        data.monitor = "test"  # for the curve alone: nothing is chosen by it
    return data, table


def _resolved(
    config: Train, out: Path, accelerator: str, module: LDRModule, data: TaskDataModule
) -> Train:
    """The config with everything that was left to the data filled in."""
    architecture = module.architecture_for(data)
    steps = config.trainer.max_steps or defaults.steps(data.stream, architecture)
    threads = config.trainer.threads or defaults.threads(data.batch_rows, architecture)
    chains = config.hyperposterior.chains or defaults.chains(data.corpus)
    return replace(
        config,
        out=str(out),
        likelihood=architecture.likelihood,
        data=replace(config.data, batch_rows=data.batch_rows),
        model=replace(
            config.model, hidden=architecture.hidden or None, features=architecture.features
        ),
        hyperposterior=replace(config.hyperposterior, chains=chains),
        trainer=replace(config.trainer, max_steps=steps, accelerator=accelerator, threads=threads),
    )


class _Progress(Callback):
    def __init__(self, bar: Progress) -> None:
        self.bar = bar

    def on_train_batch_end(self, trainer: Trainer, *_: Any) -> None:
        self.bar(trainer.global_step, trainer.max_steps)


def _fit(
    config: Train, module: LDRModule, data: TaskDataModule, logger: TensorBoardLogger, bar: Callback
) -> None:
    assert config.out is not None and config.trainer.max_steps is not None
    for name in ("lightning.pytorch", "lightning.fabric"):  # banners and advertising tips
        logging.getLogger(name).setLevel(logging.WARNING)
    steps, checkpoint = config.trainer.max_steps, Path(config.out, folders.CHECKPOINT)
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", module=r"lightning\.")  # advice for a Trainer's author
        trainer = Trainer(
            accelerator=config.trainer.accelerator,
            devices=1,
            precision=config.trainer.precision,  # type: ignore[arg-type]
            max_steps=steps,
            logger=logger,
            log_every_n_steps=min(steps, 50),
            callbacks=[bar, AtomicCheckpoint(checkpoint, config.trainer.checkpoint_seconds)],
            check_val_every_n_epoch=None,
            val_check_interval=max(steps // _VALIDATIONS, min(steps, 50)),
            num_sanity_val_steps=0,
            enable_checkpointing=False,
            enable_model_summary=False,
            enable_progress_bar=False,
        )
        threads = torch.get_num_threads()
        try:
            torch.set_num_threads(config.trainer.threads or threads)
            trainer.fit(module, datamodule=data)
        except SIGTERMException:  # which would exit with status 0
            raise SystemExit(143) from None
        except SystemExit as error:  # Lightning's answer to Ctrl-C
            raise KeyboardInterrupt from error
        finally:
            torch.set_num_threads(threads)


def _scores(
    model: FittedModel, data: TaskDataModule, bar: Callable[[str], Progress]
) -> list[dict[str, Any]]:
    """Test scores, then validation scores; or, lacking both, in-sample ones."""
    splits = data.corpus.splits
    held_out = [name for name in ("test", "val") if name in splits]
    return [
        score(model, splits[name], name, not held_out, bar("Scoring")).overall
        for name in held_out or splits
    ]


def _log_results(
    logger: TensorBoardLogger, config: Train, model: FittedModel, scored: list[dict[str, Any]]
) -> None:
    """A run shows in the hparams table only if its metrics are passed with its settings."""
    metrics = {
        f"{'in_sample' if overall['in_sample'] else overall['split']}_final/{name}": value
        for overall in scored
        for name, value in overall.items()
        if isinstance(value, float)
    }
    steps = config.trainer.max_steps
    logger.log_hyperparams(asdict(config), metrics, step=steps)
    per_row = model.tasks["evidence"] / model.tasks["rows"]
    logger.experiment.add_histogram("tasks/evidence_per_row", per_row.to_numpy(), steps)
    logger.finalize("success")
