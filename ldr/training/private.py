"""The private parts of Lightning that have no public equal. No other file uses any.

pyproject.toml allows only the versions of Lightning that this file has been tried with.
"""

from typing import Any

from lightning import LightningModule, Trainer


def data_source(trainer: Trainer, loop: str) -> Any:
    """What the loop `fit`, `fit.validate`, `validate`, `test` or `predict` asks for its loaders.

    Lightning has no hook that sees a dict of loaders before it zips them into batches.
    """
    if loop == "fit.validate":
        return trainer.fit_loop.epoch_loop.val_loop._data_source
    return getattr(trainer, f"{loop}_loop")._data_source


def has_trainer(module: LightningModule) -> bool:
    """Its public `trainer` raises if there is none."""
    return module._trainer is not None


def spawns(trainer: Trainer) -> bool:
    """Whether the strategy's processes are spawned or forked, and do not run the user's script."""
    return getattr(trainer.strategy, "_start_method", "popen") != "popen"


def optimise(module: LightningModule, automatically: bool) -> None:
    """Change the way in the middle of a fit. Lightning counts each way's steps apart."""
    loop, step = module.trainer.fit_loop.epoch_loop, module.global_step
    loop.automatic_optimization.optim_progress.optimizer.step.total.completed = step
    loop.manual_optimization.optim_step_progress.total.completed = step
    module.automatic_optimization = automatically


def count_steps_for_any_optimisation(checkpoint: dict[str, Any]) -> None:
    """The same for a checkpoint, which may be resumed in another way than it was written in."""
    if progress := checkpoint.get("loops", {}).get("fit_loop"):
        automatic = progress["epoch_loop.automatic_optimization.optim_progress"]["optimizer"][
            "step"
        ]
        for count in (automatic, progress["epoch_loop.manual_optimization.optim_step_progress"]):
            count["total"] = dict.fromkeys(count["total"], checkpoint["global_step"])
