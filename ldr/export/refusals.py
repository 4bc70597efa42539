"""The models that cannot be exported, each with its reason."""

from typing import TYPE_CHECKING

import numpy as np
import onnxruntime
import torch
from torch import Tensor

from ldr.data.encoding.text import Text
from ldr.errors import LDRError, listing
from ldr.export.graph import Graph
from ldr.export.operators import Unrecordable
from ldr.export.recorder import record
from ldr.nn.traceable import TraceablePredictor

if TYPE_CHECKING:
    from ldr.fitted.state import ModelState

LARGEST_FILE = 2**31 - 1
"""In bytes: the most that one Protocol Buffers message, and so one ONNX file, can hold."""

_PROBE_ROWS, _TOLERANCE = 3, 1e-4
_INSTEAD = "Use predict, or torch.export on model.predictor."


def check_model(model: "ModelState") -> None:
    """What shows before anything is built."""
    schema = model.schema
    if texts := [f.name for f in schema.features if isinstance(f, Text)]:
        raise LDRError(
            f"This model cannot be exported, because it reads {listing(texts)} through a "
            "pretrained text encoder, whose tokenizer ONNX cannot hold. Use predict, or train on "
            "embeddings that you compute yourself."
        )
    heads = (len(model.tasks) + 1) * model.heads.draws * model.heads.sizes.numbers
    check_size(model, heads * np.float64().nbytes + sum(x.nbytes for x in model.weights.values()))


def check_size(model: "ModelState", size: int) -> None:
    """Refuse a file of so many bytes, if that is too many."""
    if size > LARGEST_FILE:
        raise LDRError(
            f"This model cannot be exported: with {len(model.tasks):,} tasks and "
            f"{model.heads.draws:,} draws it needs {size / 1e9:,.2f} GB, and ONNX's size limit is "
            f"{LARGEST_FILE / 1e9:.2f} GB. Train with a lower model.megabytes, which keeps fewer "
            "draws, or with smaller heads: lower model.direct_inputs or model.features."
        )


def check_backbone(model: "ModelState", predictor: TraceablePredictor) -> None:
    """A user's module may do anything, so its graph is tried on other rows than were recorded."""
    if (module := model.network.encoder.user_module()) is None:
        return
    encoder, graph = predictor.network.encoder, Graph()
    weights = {name: x[:1] for name, x in predictor.weights.items()}
    # Zeros and ones are valid as indices too.
    shape, generator = (2, _PROBE_ROWS, encoder.inputs), torch.Generator().manual_seed(0)
    example, rows = torch.randint(2, shape, generator=generator).float()
    refusal = f"The backbone {type(module).__name__} cannot be exported"

    def features(inputs: Tensor) -> Tensor:
        return encoder(weights, inputs)

    try:
        given = graph.input(np.float32, rows.shape, "rows")
        graph.output(record(graph, features, given, example), np.float32)
        session = onnxruntime.InferenceSession(graph.model().SerializeToString())
        (found,) = session.run(None, {given: rows.numpy()})
    except Unrecordable as error:
        raise LDRError(f"{refusal}, because it {error}. {_INSTEAD}") from error
    except Exception as error:  # onnxruntime's errors have no base class of their own
        raise LDRError(f"{refusal}: {error}\n{_INSTEAD}") from error
    if not np.allclose(found, features(rows).detach(), _TOLERANCE, _TOLERANCE):
        raise LDRError(
            f"{refusal}, because its graph gives other features than it does itself, as happens "
            f"when it draws random numbers or computes outside torch. {_INSTEAD}"
        )
