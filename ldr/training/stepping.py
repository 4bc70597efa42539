"""How a run's steps are taken under the Trainer: by Lightning, or by hand."""

from typing import Any

from lightning import Callback, LightningModule
from lightning.pytorch.callbacks import GradientAccumulationScheduler, StochasticWeightAveraging
from torch import Tensor
from torch.optim import Optimizer

from ldr.errors import LDRError
from ldr.nn.encoders.tuned import TunedEncoder
from ldr.ragged.batch import Batch
from ldr.training import private
from ldr.training.loop import Loop
from ldr.training.monitor import is_logging_step, publish
from ldr.training.optimisers import NO_LOSS, Dynamics, PriorAdam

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


class Stepping:
    """The sampler is stepped by hand, and so is a point estimate if nothing could tell.

    The kernels give its gradient, and sending that through autograd and Lightning's closure makes
    a small step take half as long again.

    Args:
        stock: The class whose hooks are known to allow that.
    """

    def __init__(self, module: LightningModule, loop: Loop, stock: type[LightningModule]) -> None:
        self.loop, self._module, self._trainer = loop, module, module.trainer
        self._own_step = _overrides(module, stock, ("training_step",))
        self._logged = module.global_step
        self._loss: Tensor | None = None
        """The last that was handed out, for as long as what becomes of it matters."""
        for optimiser in self._trainer.optimizers:
            if isinstance(optimiser, Dynamics):
                optimiser.loop = loop
        self._short_cut = self._is_unwatched(stock)
        if self._short_cut:
            private.optimise(module, automatically=False)

    def take(self, batch: Batch, may_be_dropped: bool) -> Tensor | None:
        """The batch's loss. A stock module's sampler has no use for one."""
        loop, step = self.loop, self._trainer.global_step + 1
        loss: Tensor | None
        if loop.run.point and not self._short_cut:
            loss = loop.loss(batch)
            self._loss = loss if may_be_dropped else None
        else:
            optimiser: Any = self._module.optimizers()
            position = optimiser.optimizer.position()
            slope = optimiser.step(lambda: loop.log_posterior(batch, position))
            loss = slope.value.sum() / -loop.rows if loop.run.point or self._own_step else None
            self._loss = None if loop.run.point or loss is None else loss.clone()
        due = is_logging_step(self._trainer, step) or step == loop.learner.schedule.steps
        if due and step != self._logged:  # once, however many batches the step has
            self._logged = step
            publish(self._trainer, step, loop.monitor.flush(loop.run.position.detach(), step))
        return loss

    def differentiated(self) -> None:
        """Note a backward pass."""
        self._loss = None

    def before(self, optimiser: Optimizer) -> None:
        """Make the gradients ready for its step."""
        if self.loop.run.point and self._loss is not None:
            self._module.backward(self._loss)
        if isinstance(optimiser, Dynamics):  # which can go back from a bad gradient
            return
        for group in optimiser.param_groups:
            for gradient in (parameter.grad for parameter in group["params"]):
                if gradient is not None and not gradient.is_sparse:
                    gradient.nan_to_num_(0, 0, 0)

    def check(self, outputs: Any) -> None:
        """Refuse a loss that a subclass has changed, since the sampler has already moved."""
        if self.loop.run.point or not self._own_step:
            return
        own, self._loss = self._loss, None
        returned: Any = outputs.get("loss", own) if outputs else own
        if own is None or not returned.nan_to_num().equal(own.nan_to_num()):
            raise LDRError(NO_LOSS)

    def end(self) -> None:
        """Leave the module as it was, and the optimisers without the loop or any gradients."""
        if self._short_cut:
            private.optimise(self._module, automatically=True)
        for optimiser in self._trainer.optimizers:
            vars(optimiser).pop("loop", None)
            optimiser.zero_grad()

    def _is_unwatched(self, stock: type[LightningModule]) -> bool:
        trainer = self._trainer
        watched = _overrides(self._module, stock, _MODULE_HOOKS) or any(
            _overrides(callback, Callback, _CALLBACK_HOOKS)
            or isinstance(callback, GradientAccumulationScheduler | StochasticWeightAveraging)
            for callback in trainer.callbacks  # type: ignore[attr-defined]
        )
        changed = trainer.gradient_clip_val or trainer.accumulate_grad_batches != 1
        ours = [*map(type, trainer.optimizers)] == [PriorAdam] and not trainer.lr_scheduler_configs
        tuned = isinstance(self.loop.run.network.encoder, TunedEncoder)
        return ours and not (watched or changed or tuned)


def _overrides(given: object, base: type, hooks: tuple[str, ...]) -> bool:
    found = (getattr(getattr(given, hook), "__func__", None) for hook in hooks)
    return any(own is not getattr(base, hook) for own, hook in zip(found, hooks, strict=True))
