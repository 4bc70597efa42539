"""The encoders, any of which can be the LDR."""

from typing import Any

import torch
from torch import nn

from ldr.errors import LDRError
from ldr.nn.encoders.base import Encoder
from ldr.nn.encoders.built_in import ConvEncoder, MLPEncoder
from ldr.nn.encoders.module import ModuleEncoder
from ldr.nn.encoders.tanh import TanhEncoder
from ldr.ragged.packing import Packing

ENCODERS: dict[str, type[Encoder]] = {
    encoder.kind: encoder for encoder in (TanhEncoder, ConvEncoder, MLPEncoder)
}
"""Those that a setting or a saved model may ask for by name."""


def check_backbone(backbone: object) -> None:
    """Refuse a value of the setting `backbone` that is no encoder."""
    if not isinstance(backbone, nn.Module) and backbone not in (None, *ENCODERS):
        raise LDRError(f"backbone must be {', '.join(ENCODERS)} or an nn.Module; got {backbone!r}.")


def encoder_from_json(saved: dict[str, Any], module: nn.Module | None) -> Encoder:
    """From what `Network.to_json` wrote, and the user's `module` if the LDR was one."""
    record = saved["backbone"] or {"kind": TanhEncoder.kind, "shape": [saved["inputs"]]}
    shape, encoder = tuple(record["shape"]), ENCODERS.get(record["kind"])
    if encoder and module is not None:
        raise LDRError("This model's LDR is built in, so it takes no backbone.")
    if encoder:
        with torch.random.fork_rng(devices=[]):
            return encoder.sized(shape, saved["hidden"], saved["features"])
    if module is None:
        raise LDRError(
            f"This model's LDR is a custom module, {record['name']!r}, and no code is run from "
            "a saved file. Pass one in: backbone=module in Python, or "
            "backbone._target_=package.Class on the command line."
        )
    packing = Packing(**record["packing"]) if record.get("packing") else None
    custom = ModuleEncoder(module, shape, integer=record["integer"], packing=packing)
    if custom.features != saved["features"]:
        raise LDRError(
            f"This {custom.name} returns {custom.features} features, but the model was "
            f"trained on {saved['features']}."
        )
    return custom
