"""`ldr curves`."""

import inspect
from collections.abc import Callable
from dataclasses import asdict

from ldr.cli.settings import Curves
from ldr.cli.studies import conduct
from ldr.errors import LDRError, check_choice
from ldr.theory import figures, gaussian_mean, ldr_network, task_prior
from ldr.theory.figures import Tables

_EXPERIMENTS: dict[str, Callable[..., Tables]] = {
    "task_prior": task_prior,
    "gaussian_mean": gaussian_mean,
    "ldr_network": ldr_network,
}


def run(config: Curves) -> None:
    """Run one of Baxter's experiments, and write its tables and figures."""
    check_choice("experiment", config.experiment, _EXPERIMENTS)
    experiment = _EXPERIMENTS[config.experiment]
    settings = {key: value for key, value in asdict(config).items() if value is not None}
    for key in ("out", "overwrite", "experiment"):
        settings.pop(key, None)
    accepted = [key for key in inspect.signature(experiment).parameters if key != "progress"]
    for key in settings.keys() - accepted:
        raise LDRError(
            f"experiment={config.experiment} has no {key}. It takes {', '.join(accepted)}."
        )
    conduct(
        "curves",
        config,
        lambda progress: experiment(**settings, progress=progress),
        figures.task_prior if experiment is task_prior else figures.learners,
        shown=("slopes", "rows", "ranks"),
    )
