"""What the Trainer's way of optimising asks of a run: refusing it, or finding a shorter way."""

from lightning import Callback, LightningModule, Trainer
from lightning.pytorch.callbacks import GradientAccumulationScheduler, StochasticWeightAveraging
from torch import nn
from torch.optim import Optimizer

from ldr.errors import LDRError
from ldr.nn.encoders.tuned import TunedEncoder
from ldr.training.loop import ENDLESS, Loop
from ldr.training.optimisers import USE_POINT, Dynamics, Langevin, PriorAdam
from ldr.training.run import Run

_CALLBACK_HOOKS = (
    "on_before_zero_grad",
    "on_before_backward",
    "on_after_backward",
    "on_before_optimizer_step",
)
_MODULE_HOOKS = (
    *_CALLBACK_HOOKS,
    "training_step",
    "backward",
    "configure_gradient_clipping",
    "optimizer_step",
    "optimizer_zero_grad",
)


def check_trainer(trainer: Trainer, sampled: bool) -> None:
    """Before Lightning's own check, whose advice does not apply."""
    if sampled and trainer.gradient_clip_val:
        raise LDRError(f"Clipped gradients would bias the sampler's draws. {USE_POINT}")
    if sampled and trainer.accumulate_grad_batches != 1:
        raise LDRError(
            "The sampler takes a step for each batch, and cannot accumulate gradients. Raise the "
            "data's batch_rows, or use hyperposterior='point'."
        )


def attach(trainer: Trainer, loop: Loop, given_backbone: object) -> None:
    """Refuse optimisers that cannot train this run, and tell ours of the loop."""
    if loop.run.point:
        _check_parameters(trainer, loop.run, given_backbone)
    elif [type(x) for x in trainer.optimizers] != [Langevin] or trainer.lr_scheduler_configs:
        raise LDRError(f"The sampler takes no optimiser or scheduler of yours. {USE_POINT}")
    elif trainer.lightning_module.automatic_optimization:
        raise LDRError(f"The sampler needs automatic_optimization off. {USE_POINT}")
    for optimiser in trainer.optimizers:
        if isinstance(optimiser, Dynamics):
            optimiser.loop = loop
            if loop.learner.schedule.steps == ENDLESS:
                raise LDRError(
                    "The schedule needs an end. Give the Trainer max_steps or max_epochs."
                )


def needs_no_autograd(trainer: Trainer, run: Run, stock: type[LightningModule]) -> bool:
    """Whether nothing could tell if a point estimate were stepped as the sampler is.

    The kernels give the gradient, and sending it through autograd and Lightning's closure makes a
    small step take half as long again. `stock` is the class whose hooks are known.
    """

    def overrides(given: object, base: type, hooks: tuple[str, ...]) -> bool:
        found = (getattr(getattr(given, hook), "__func__", None) for hook in hooks)
        return any(own is not getattr(base, hook) for own, hook in zip(found, hooks, strict=True))

    watched = overrides(trainer.lightning_module, stock, _MODULE_HOOKS) or any(
        overrides(callback, Callback, _CALLBACK_HOOKS)
        or isinstance(callback, GradientAccumulationScheduler | StochasticWeightAveraging)
        for callback in trainer.callbacks  # type: ignore[attr-defined]
    )
    changed = trainer.gradient_clip_val or trainer.accumulate_grad_batches != 1
    ours = [type(x) for x in trainer.optimizers] == [PriorAdam] and not trainer.lr_scheduler_configs
    return ours and not (watched or changed or isinstance(run.network.encoder, TunedEncoder))


def detach(trainer: Trainer) -> None:
    """Let go of the loop and of the last gradients."""
    for optimiser in trainer.optimizers:
        vars(optimiser).pop("loop", None)
        optimiser.zero_grad()


def drop_bad_gradients(optimiser: Optimizer) -> None:
    """Zero what is not finite, unless the optimiser can recover from it."""
    for group in () if isinstance(optimiser, Dynamics) else optimiser.param_groups:
        for gradient in (parameter.grad for parameter in group["params"]):
            if gradient is not None and not gradient.is_sparse:
                gradient.nan_to_num_(0, 0, 0)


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
