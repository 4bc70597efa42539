"""The weights that a module trains, once data or a checkpoint has given their sizes."""

import json
import logging
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from typing import Any, NoReturn

import torch
from torch import Tensor, nn

from ldr.errors import LDRError
from ldr.fitted.convergence import Convergence, convergence
from ldr.fitted.format import from_plain, to_plain
from ldr.fitted.model import FittedModel
from ldr.inference.distributed import DistributedContext
from ldr.inference.heads import HeadInference
from ldr.likelihoods import likelihood_class, likelihood_from_json
from ldr.memory import memory_advice
from ldr.nn.encoders import ModuleEncoder
from ldr.nn.encoders.tuned import TunedEncoder
from ldr.nn.laplace_prior import SavedLaplacePrior
from ldr.nn.network import Network
from ldr.nn.prior import ModelPrior
from ldr.progress import Progress
from ldr.settings import ModuleSettings
from ldr.training import continuation, defaults, hardware
from ldr.training.coordinates import Coordinates
from ldr.training.datamodule import TaskDataModule
from ldr.training.finish import finish
from ldr.training.trajectory import Trajectory

log = logging.getLogger(__name__)

_BACKBONE = "backbone.module."

Structure = dict[str, Any]
"""The sizes that a run takes from its data, as a checkpoint holds them."""


class NoRun:
    """What a module has in place of a `Run`, until it meets data or a checkpoint."""

    needs_heads = False

    @property
    def fitted(self) -> NoReturn:
        """There is no model yet."""
        raise LDRError(
            "This module has no heads yet. Call Trainer.fit on it first; or, if its checkpoint "
            "is from before the end, give the Trainer the TaskDataModule it was trained on."
        )

    def on(self, data: TaskDataModule, settings: ModuleSettings) -> "Run":
        """A run on this data, which starts from any earlier model's weights."""
        network = network_for(data, settings)
        point = settings.hyperposterior == "point"
        run = Run(_structure(network, data, settings), network, settings, point)
        if earlier := continuation.laplace_prior(data.init, data.dataset, run.prior, run.position):
            assert data.init
            run.start_at(earlier.position, data.init.laplace_prior())
        elif network.effects and data.dataset.screen.possible:
            # On a large table the sampler moves scales too slowly to begin far from them.
            scales = data.dataset.screen.scales(network.effects)
            run.start_at(run.prior.with_scales(run.position.detach(), scales), {})
        return run

    def restored(self, checkpoint: dict[str, Any], settings: ModuleSettings) -> "Run":
        """The run of a checkpoint, in the form that it had. Lightning then loads its weights."""
        structure = checkpoint["ldr"]["structure"]
        sizes, label = structure["architecture"], structure.get("label")
        if label:
            likelihood = likelihood_from_json(**json.loads(label))
        else:  # the first release saved only the name, which is all that its priors need
            likelihood = likelihood_class(sizes["likelihood"])()
        inference = _inference(likelihood, settings)
        custom = settings.backbone if isinstance(settings.backbone, nn.Module) else None
        network = Network.from_json(sizes, inference, settings.deviation, custom)
        return Run.from_checkpoint(checkpoint, network, settings)


class Run:
    """The shared weights, the chains that move them, and the model that they end in.

    A sampler's weights are one flat parameter. Those of a `point` estimate are named, and its
    backbone trains its own parameters.
    """

    def __init__(
        self, structure: Structure, network: Network, settings: ModuleSettings, point: bool
    ) -> None:
        self.structure, self.point, self.given_encoder = structure, point, network.encoder
        if point and isinstance(network.encoder, ModuleEncoder) and not network.encoder.frozen:
            network = replace(network, encoder=TunedEncoder(network.encoder, structure["chains"]))
        self.prior = ModelPrior(
            network,
            tuple(structure["columns"]),
            structure["tasks"],
            settings.covariance,
            settings.hyperprior,
            structure["intercept"],
            point,
        )
        generator = torch.Generator().manual_seed(settings.seed)
        self.start_at(self.prior.initial_position(structure["chains"], generator), {})
        self.batches = 0
        """Trained on so far. With accumulated gradients they are more than the steps."""
        self.moments: dict[nn.Parameter, dict[str, Any]] = {}
        """Adam's state for a backbone's parameters, if it came from a flat position."""
        self.sized_for = "cpu"
        """The kind of device whose default batches it keeps, wherever it is resumed."""
        self.model: FittedModel | None = None
        """Made by `solve_heads`, and outdated by any further step."""
        self._solved_at: list[float] | None = None

    @classmethod
    def from_checkpoint(
        cls, checkpoint: dict[str, Any], network: Network, settings: ModuleSettings
    ) -> "Run":
        """The inverse of `to_checkpoint`."""
        saved, tensors, encoder = checkpoint["ldr"], checkpoint["state_dict"], network.encoder
        # The prior is centred on the weights that the run began with.
        older = {
            k.removeprefix(_BACKBONE): x for k, x in tensors.items() if k.startswith(_BACKBONE)
        }
        encoder.restore(saved.get("encoder", older), saved["structure"]["trained"])
        run = cls(saved["structure"], network, settings, point="position" not in tensors)
        run.sized_for = saved.get("sized_for", "cpu")
        if saved["trajectory"]:
            run.trajectory = Trajectory.from_plain(saved["trajectory"])
        run.batches = saved.get("batches", run.trajectory.state.step)
        if saved["model"]:
            run.model = from_plain(
                FittedModel, saved["model"], encoder.user_module(), settings.solver
            )
        return run

    def to_checkpoint(self, with_model: bool) -> dict[str, Any]:
        """Tensors and plain containers only, so that it loads under `weights_only`."""
        return {
            "structure": self.structure,
            "sized_for": self.sized_for,
            "batches": self.batches,
            "encoder": self.given_encoder.saved_state(),
            "trajectory": self.trajectory.to_plain(),
            "model": to_plain(self.model) if with_model and self.model else None,
        }

    def start_at(self, position: Tensor, values: SavedLaplacePrior) -> None:
        """With new parameters. A backbone that is not in the position takes these `values`."""
        self.held = Coordinates(self.prior, position) if self.point else nn.Parameter(position)
        self.trajectory = Trajectory.starting_at(position)
        if isinstance(self.network.encoder, TunedEncoder):
            self.network.encoder.start_at(values)

    def attributes(self) -> dict[str, nn.Module | nn.Parameter]:
        """What a module must hold, for the tensors to follow its device and be checkpointed."""
        encoder = self.network.encoder
        if self.point:
            return {"coordinates": self.held, "backbone": encoder.exposed(), "prior": self.prior}
        return {"position": self.held, "backbone": encoder, "prior": self.prior}

    def as_module(self) -> nn.Module:
        """One that has only those `attributes`."""
        module = nn.Module()
        for name, value in self.attributes().items():
            setattr(module, name, value)
        return module

    @property
    def position(self) -> Tensor:
        """[chains, coordinates]"""
        return self.held() if isinstance(self.held, Coordinates) else self.held

    @property
    def network(self) -> Network:
        """What the weights belong to."""
        return self.prior.network

    @property
    def given_network(self) -> Network:
        """With its backbone untuned, as another run would take it."""
        return replace(self.network, encoder=self.given_encoder)

    @property
    def needs_heads(self) -> bool:
        """Whether it has taken steps since its heads were last solved."""
        return self.model is None and self.batches > 0

    @property
    def fitted(self) -> FittedModel:
        """The `model`, which must exist."""
        return self.model or NoRun().fitted

    def on(self, data: TaskDataModule, settings: ModuleSettings) -> "Run":
        """This run, if the data gives the sizes that it has."""
        data.follow(self.network.likelihood.name)
        self._check(_structure(network_for(data, settings), data, settings))
        # An old checkpoint has the likelihood's name, and only the data has its encoding.
        self.prior.network = self.network.inferring(likelihood=data.dataset.schema.likelihood)
        return self

    def restored(self, checkpoint: dict[str, Any], settings: ModuleSettings) -> "Run":
        """The run of a checkpoint, if that has the sizes of this one."""
        self._check(checkpoint["ldr"]["structure"])
        network = self.given_network.laid_out_as(checkpoint["ldr"]["structure"]["architecture"])
        continuation.check_kept(network, settings, "A checkpoint")
        return self.from_checkpoint(checkpoint, network, settings)

    def solve_heads(
        self,
        data: TaskDataModule,
        settings: ModuleSettings,
        context: DistributedContext,
        progress: Progress | None,
    ) -> None:
        """Make the `model` from the draws that have been kept."""
        position = self.position.detach()
        draws = [draw.to(position) for draw in self.trajectory.draws]
        if not (self.point or draws):
            log.warning("Training stopped before its first draw, so the last weights are used.")
        with (
            torch.inference_mode(False),
            hardware.seeded(self.network.encoder, position.device, settings.seed, self.batches),
            memory_advice("solving the heads", hardware.SMALLER_MODEL),
        ):
            draws = draws or [self.position.detach()]  # anew, outside any inference mode
            self.model = finish(data, self.prior, draws, self.batches, settings, context, progress)
        self._solved_at = self._sums()

    def convergence(self, data: TaskDataModule) -> Convergence | None:
        """The check of the finished model, on its training rows."""
        network = self.fitted.network
        network = replace(network, encoder=network.encoder.remembering(self.network.encoder))
        return convergence(replace(self.fitted, network=network), data.dataset.train)

    def outdate_if_moved(self) -> None:
        """Drop the `model`, if something other than a step has since changed the weights."""
        if self.model and self._solved_at and self._solved_at != self._sums():
            self.model = None

    @contextmanager
    def standing_at(self, state: dict[str, Tensor]) -> Iterator[None]:
        """With the weights of this `state_dict` for a while, if they are not its own."""
        holder = self.as_module()
        own = holder.state_dict()
        others = [k for k in own if k in state and state[k].data_ptr() != own[k].data_ptr()]
        kept = {name: own[name].clone() for name in others}
        holder.load_state_dict({name: state[name] for name in others}, strict=False)
        try:
            self.outdate_if_moved()
            yield
        finally:
            holder.load_state_dict(kept, strict=False)

    def _sums(self) -> list[float]:
        return [float(x.detach().nansum()) for x in self.as_module().parameters()]

    def _check(self, structure: Structure) -> None:
        if _binding(structure) != _binding(self.structure):
            raise LDRError("This module or checkpoint was built for other data or sizes.")


def _binding(structure: Structure) -> Structure:
    """What two runs on the same data and settings must agree on.

    `coding` covers the labels and the levels. What was screened from the data stays as the run
    found it, since another release or processor may find otherwise.
    """
    sizes = structure["architecture"]
    none_or_all = sizes["direct"] == 0, sizes["direct"] == sizes["inputs"]
    screened = {"direct": none_or_all, "selected": None, "effects": None}
    return structure | {"label": None, "architecture": sizes | screened}


def network_for(data: TaskDataModule, settings: ModuleSettings) -> Network:
    """The network that these settings give on this data."""
    data.embed_with(settings.encoder)
    inference = _inference(data.dataset.schema.likelihood, settings)
    if data.init is not None:
        return continuation.network(data.init, data.dataset.schema, inference, settings)
    network = defaults.network(data.dataset, inference, settings)
    if len(data.dataset.holdout):
        network.sharing.require_shared("holdout_tasks")
    return network


def _inference(likelihood: Any, settings: ModuleSettings) -> HeadInference:
    return HeadInference(likelihood, settings.posterior, settings.solver_steps, settings.solver)


def _structure(network: Network, data: TaskDataModule, settings: ModuleSettings) -> Structure:
    dataset = data.dataset
    return {
        "architecture": network.to_json(),
        "trained": network.encoder.trained(),
        "columns": list(dataset.schema.columns),
        "tasks": len(dataset.train),
        "chains": settings.chains or defaults.chains(dataset),
        "intercept": data.intercept,
        "coding": dataset.schema.fingerprint(),
        "label": json.dumps(dataset.schema.likelihood.to_json()),
    }
