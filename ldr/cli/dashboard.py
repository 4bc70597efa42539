"""What `ldr train` logs besides the module's curves. Most of it only TensorBoard can show."""

from dataclasses import asdict
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
from lightning.pytorch.loggers import Logger, TensorBoardLogger

from ldr.cli.settings import GROUPS, Train
from ldr.data.table import Table
from ldr.errors import printable
from ldr.evaluation import diagnostics, figures
from ldr.evaluation.scores import Scores
from ldr.files import remove
from ldr.fitted.convergence import Convergence
from ldr.fitted.model import FittedModel

_LAYOUT = {
    "Learning": {
        "held-out log loss": ["^(val|test)/log_loss"],
        "log evidence a row": ["^train/evidence_per_row"],
        "scales of the prior": ["^prior/"],
    },
    "Health": {
        "kinetic temperature, at most about 1.1": ["^dynamics/kinetic_temperature"],
        "R-hat of the predictions, and its limit": ["^convergence/"],
        "divergences and failed solves": ["^dynamics/divergences", "^solver/cholesky_failures"],
        "nats left by the head solver": ["^solver/residual"],
    },
    "Speed": {"rows a second": ["^speed/rows_per_second"]},
}


def begin(folder: Path, resumed_at: int, **settings: Any) -> TensorBoardLogger:
    """TensorBoard is told to drop the steps that a killed run logged and lost."""
    logger = TensorBoardLogger(
        folder.resolve(),
        name="",
        version="",
        default_hp_metric=False,
        purge_step=resumed_at or None,
        **settings,
    )
    logger.experiment.add_custom_scalars(
        {
            group: {title: ["Multiline", tags] for title, tags in charts.items()}
            for group, charts in _LAYOUT.items()
        }
    )
    return logger


def finish(
    loggers: list[Logger],
    config: Train,
    step: int,
    model: FittedModel,
    table: Table,
    scored: list[Scores],
    curve: pd.DataFrame | None,
    convergence: Convergence | None = None,
) -> None:
    """Add the settings, the final scores and any figures, and close the loggers."""
    metrics = {
        f"{_split(scores)}_final/{name}": value
        for scores in scored
        for name, value in scores.overall.items()
        if isinstance(value, float)
    }
    if convergence:
        metrics |= {"convergence/r_hat": convergence.r_hat, "convergence/limit": convergence.limit}
    # TensorBoard's table opens on the five that sort first.
    choices = {group: getattr(config, group).name for group in GROUPS if group != "data"}
    settings = asdict(config)
    settings["choice"] = choices | {"seed": settings.pop("seed")}
    del settings["logger"]  # one service is not to learn the password of another
    for logger in loggers:
        if isinstance(logger, TensorBoardLogger):
            # A run shows in the hparams table only if its metrics are passed with its settings.
            logger.log_hyperparams(settings, metrics, step=step)
            _draw(logger, step, model, table, scored, curve)
        else:
            logger.log_hyperparams(settings)
            logger.log_metrics(metrics, step)
        logger.finalize("success")


def _draw(
    logger: TensorBoardLogger,
    step: int,
    model: FittedModel,
    table: Table,
    scored: list[Scores],
    curve: pd.DataFrame | None,
) -> None:
    writer = logger.experiment
    tasks, (first, *_) = model.tasks, scored
    histograms = {"rows": tasks["rows"], "evidence_per_row": tasks["evidence"] / tasks["rows"]}
    for name in filter(first.by_task.__contains__, ("log_loss", "auc", "rmse", "accuracy")):
        histograms[f"{_split(first)}_{name}"] = first.by_task[name].dropna()
    for name, values in histograms.items():
        if len(values):
            writer.add_histogram(f"tasks/{name}", _binnable(values), step, bins=30)

    inputs = diagnostics.probe(model, table)
    calibration = figures.calibration(model.schema.likelihood.calibration(first.rows))
    drawn = {f"calibration/{_split(first)}": calibration}
    if len(variances := diagnostics.feature_variances(model, inputs)):
        drawn["features/in_use"] = figures.features(variances)
    if curve is not None:
        drawn["holdout/few_shot"] = figures.few_shot(curve)
        for point in curve.to_dict("records"):
            scores = {f"holdout/{k}": point[k] for k in ("log_loss", "accuracy") if k in point}
            logger.log_metrics(scores, step=point["examples"])
    for tag, figure in drawn.items():
        writer.add_figure(tag, figure, step, close=False)
    _project(logger, diagnostics.task_map(model, inputs), tasks, first.by_task)


def _binnable(values: pd.Series) -> np.ndarray:
    """NumPy fits no bins between values that differ only in their last digits, or are vast."""
    return values.clip(-1e12, 1e12).to_numpy(np.float32).astype(float)


def _split(scores: Scores) -> str:
    return "in_sample" if scores.overall["in_sample"] else str(scores.overall["split"])


def _project(
    logger: TensorBoardLogger, places: pd.DataFrame, tasks: pd.DataFrame, by_task: pd.DataFrame
) -> None:
    """The projector's labels are lines of tab-separated text, and it escapes nothing."""
    names = [printable(task).replace("\n", "\\n") for task in places.index]
    losses = by_task.set_index("task")["log_loss"].reindex(places.index).round(4)
    labels = list(zip(names, tasks["rows"][places.index], losses, strict=True))
    remove(Path(logger.log_dir, "00000"))  # a resumed run may have come this far before
    logger.experiment.add_embedding(
        places.to_numpy(), labels, tag="heads", metadata_header=["task", "rows", "log_loss"]
    )
