"""A module's settings and a subclass's arguments, which share one dict of `hparams`."""

from dataclasses import dataclass, field, replace
from types import FrameType
from typing import Any

from lightning import LightningModule
from lightning.pytorch.utilities.parsing import collect_init_args
from torch import nn

from ldr.settings import ModuleSettings


@dataclass
class Hyperparameters:
    """A subclass may have an argument with a setting's name, and another meaning."""

    given: ModuleSettings
    initial: dict[str, Any] = field(default_factory=dict)
    """The `hparams` as they were first saved."""
    supplied: frozenset[str] = frozenset()
    """The settings that a subclass passes on its own, and so cannot be given when it is loaded."""

    @classmethod
    def saved_on(
        cls, module: LightningModule, passed: dict[str, Any], caller: FrameType | None
    ) -> "Hyperparameters":
        """Fill the `hparams`, but not with modules, because a checkpoint holds no code."""
        given = ModuleSettings(**passed)
        # Lightning finds the arguments of subclasses in the frames above.
        subclasses = collect_init_args(caller, [], True, (type(module),)) if caller else []
        arguments = vars(given) | {name: x for each in subclasses for name, x in each.items()}
        modules = [name for name, value in arguments.items() if isinstance(value, nn.Module)]
        module.hparams.update(vars(given))
        module.save_hyperparameters(ignore=modules, frame=caller)
        module.hparams.setdefault("backbone", None)
        supplied = passed.keys() - subclasses[-1].keys() if subclasses else ()
        return cls(given, dict(module.hparams), frozenset(supplied))

    def settings(self, hparams: Any) -> ModuleSettings:
        """As given, with any later change to the `hparams`."""
        names = hparams.keys() & self.initial.keys() & vars(self.given).keys() - {"backbone"}
        changed = {name: hparams[name] for name in names if hparams[name] is not self.initial[name]}
        return replace(self.given, **{k: x for k, x in changed.items() if x != self.initial[k]})
