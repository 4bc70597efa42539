"""The whole graph: from the columns to cells, through the model in blocks, to named outputs."""

import itertools
import json
from typing import TYPE_CHECKING, Any

import numpy as np
import onnx
import torch

from ldr.errors import LDRError, check_level
from ldr.export import refusals
from ldr.export.answers import Answers, Output
from ldr.export.columns import ROWS, Columns
from ldr.export.graph import PRODUCER, Graph
from ldr.export.operators import Unrecordable
from ldr.export.recorder import record
from ldr.nn.traceable import TraceablePredictor

if TYPE_CHECKING:
    from ldr.fitted.state import ModelState

_BLOCK_NUMBERS, _MOST_BLOCK_ROWS = 1 << 19, 32
_POINTS = 64  # about those of the quadrature over one logit


def assemble(model: "ModelState", level: float) -> tuple[onnx.ModelProto, dict[str, Any]]:
    """The model in ONNX, and the description that stands in its metadata."""
    check_level(level)
    refusals.check_model(model)
    schema, network, graph = model.schema, model.network, Graph()
    weights = network.encoder.in_double({name: x.cpu() for name, x in model.weights.items()})
    predictor = TraceablePredictor(network, weights, model.heads)
    refusals.check_backbone(model, predictor)

    answers = Answers.of(schema, model.tasks.index, level)
    outputs = answers.outputs + [Output(f"known_level_{x.name}", flag=True) for x in schema.groups]
    columns = Columns(graph, schema, [output.name for output in outputs])
    answers.connect(columns, predictor)
    if not columns.described:
        raise LDRError("This model cannot be exported, because it reads no column at all.")
    cells = columns.cells()
    rows = graph("Shape", cells, end=1)
    block = _block_rows(model, answers)
    try:
        numbers = _in_blocks(graph, answers, cells, rows, columns.example, block)
    except Unrecordable as error:
        raise LDRError(f"This model cannot be exported, because it {error}.") from error

    places = itertools.count()
    for name, levels, flag in outputs:
        if flag:  # where no row names its task, every task is known
            graph.output(columns.known.get(name) or graph("Expand", True, rows), bool, [ROWS], name)
            continue
        value = graph("Gather", numbers, next(places), axis=1)
        if levels is not None:
            value = graph("Gather", levels, graph.cast(value, np.int64))
        graph.output(value, np.float64 if levels is None else levels.dtype, [ROWS], name)

    description = {
        "likelihood": schema.likelihood.name,
        "prediction": schema.layout.predicted(schema.likelihood),
        "level": level,
        "inputs": [*columns.described.values()],
        "outputs": [port.name for port in graph.root.outputs],
    }
    refusals.check_size(model, graph.size())
    proto = graph.model()
    onnx.helper.set_model_props(proto, {PRODUCER: json.dumps(description, ensure_ascii=False)})
    return proto, description


def _block_rows(model: "ModelState", answers: Answers) -> int:
    """As many as keep a block's largest tensor near the processor's cache."""
    size, outputs = model.network.latent_size, model.network.likelihood.outputs
    numbers = model.heads.draws * outputs * max(size**2, answers.heads * max(size, _POINTS))
    return int(np.clip(_BLOCK_NUMBERS // numbers, 1, _MOST_BLOCK_ROWS))


def _in_blocks(
    graph: Graph, answers: Answers, cells: str, rows: str, example: list[float], block: int
) -> str:
    """[rows, numbers]. Memory does not grow with the rows, and a single row has its own loop."""
    # The example fills up the last block, and is all that there is to answer for no rows.
    padded = graph("Concat", cells, np.array([example], np.float64), axis=0)
    width = sum(not output.flag for output in answers.outputs)

    def loop(size: int) -> str:
        with graph.body() as body:
            turn, going = graph.input(np.int64, ()), graph.input(bool, ())
            places = graph("Min", graph("Add", graph("Mul", turn, size), np.arange(size)), rows)
            like = torch.tensor([example] * size, dtype=torch.float64)
            found = record(graph, answers, graph("Gather", padded, places), like)
            graph.output(going, bool, ())
            graph.output(found, np.float64, (size, width))
        turns = graph("Max", graph("Div", graph("Add", rows, size - 1), size), 1)
        blocks = graph("Loop", graph("Squeeze", turns), True, body=body)
        return graph("Slice", graph("Reshape", blocks, [-1, width]), [0], rows)

    if block == 1:
        return loop(1)
    with graph.body() as singly:
        graph.output(loop(1), np.float64)
    with graph.body() as together:
        graph.output(loop(block), np.float64)
    return graph(
        "If", graph("Less", rows, max(block // 4, 2)), then_branch=singly, else_branch=together
    )
