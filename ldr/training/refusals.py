"""What a Trainer or its optimisers may ask for, and a run cannot honour."""

from lightning import Trainer
from lightning.pytorch.callbacks import BaseFinetuning, StochasticWeightAveraging, WeightAveraging
from torch import nn

from ldr.errors import LDRError
from ldr.training.loop import ENDLESS, Loop
from ldr.training.optimisers import USE_POINT, Dynamics, Langevin
from ldr.training.run import Run


def check_sampling(trainer: Trainer) -> None:
    """Before Lightning's own checks of manual optimisation, whose advice does not apply."""
    if trainer.gradient_clip_val:
        raise LDRError(f"Clipped gradients would bias the sampler's draws. {USE_POINT}")
    if trainer.accumulate_grad_batches != 1:
        raise LDRError(
            "The sampler takes a step for each batch, and cannot accumulate gradients. Raise the "
            "data's batch_rows, or use hyperposterior='point'."
        )
    for callback in trainer.callbacks:  # type: ignore[attr-defined]
        if isinstance(callback, BaseFinetuning | StochasticWeightAveraging | WeightAveraging):
            raise LDRError(f"The sampler cannot follow {type(callback).__name__}. {USE_POINT}")


def check_optimisers(trainer: Trainer, loop: Loop, given_backbone: object) -> None:
    """Refuse those that cannot train this run."""
    if loop.run.point:
        _check_parameters(trainer, loop.run, given_backbone)
    elif [type(x) for x in trainer.optimizers] != [Langevin] or trainer.lr_scheduler_configs:
        raise LDRError(f"The sampler takes no optimiser or scheduler of yours. {USE_POINT}")
    elif trainer.lightning_module.automatic_optimization:
        raise LDRError(f"The sampler needs automatic_optimization off. {USE_POINT}")
    scheduled = any(isinstance(optimiser, Dynamics) for optimiser in trainer.optimizers)
    if scheduled and loop.learner.schedule.steps == ENDLESS:
        raise LDRError("The schedule needs an end. Give the Trainer max_steps or max_epochs.")


def _check_parameters(trainer: Trainer, run: Run, given_backbone: object) -> None:
    groups = (group for optimiser in trainer.optimizers for group in optimiser.param_groups)
    held = {parameter for group in groups for parameter in group["params"]}
    given = given_backbone.parameters() if isinstance(given_backbone, nn.Module) else ()
    copy = run.network.encoder.exposed().parameters()
    only_the_original = held.intersection(given) and held.isdisjoint(copy)
    if only_the_original or held.isdisjoint(run.as_module().parameters()):
        raise LDRError(
            "Make your optimiser in configure_optimizers, from self.parameters() or "
            "self.backbone.parameters(). What is trained is a copy of the backbone that you gave."
        )
