"""An ONNX graph as it is built. A value is known by its name."""

import hashlib
import itertools
from collections import ChainMap
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import numpy as np
import onnx
from numpy.typing import DTypeLike
from onnx import helper, numpy_helper

import ldr

PRODUCER = "ldr"
_OPSETS, _IR_VERSION = {"": 20, "ai.onnx.ml": 4}, 9  # the first with operators on text
_LOCAL_NUMBERS = 64
_ENTRY_BYTES, _NODE_BYTES = 8, 100


class Port(NamedTuple):
    """An input or an output of a graph."""

    name: str
    dtype: DTypeLike
    shape: Sequence[int | str] | None = None

    def proto(self) -> onnx.ValueInfoProto:
        """As ONNX declares it."""
        return helper.make_tensor_value_info(self.name, element_type(self.dtype), self.shape)


class Node(NamedTuple):
    """One operation. An attribute may be a `Body`."""

    kind: str
    inputs: list[str]
    outputs: list[str]
    attributes: dict[str, Any]


@dataclass(eq=False)
class Body:
    """The whole graph, or that of a loop or a branch, which also sees the values around it."""

    inputs: list[Port] = field(default_factory=list)
    outputs: list[Port] = field(default_factory=list)
    nodes: list[Node] = field(default_factory=list)
    constants: dict[str, np.ndarray] = field(default_factory=dict)

    def prune(self) -> set[str]:
        """Drop what no output depends on, and return the names that are still used."""
        used, kept = {port.name for port in self.outputs}, []
        for node in reversed(self.nodes):
            if used.intersection(node.outputs):
                bodies = (x for x in node.attributes.values() if isinstance(x, Body))
                used.update(node.inputs, *(body.prune() for body in bodies))
                kept.append(node)
        self.nodes = kept[::-1]
        self.constants = {name: x for name, x in self.constants.items() if name in used}
        return used

    def proto(self) -> onnx.GraphProto:
        """As ONNX stores it."""
        nodes = []
        for kind, inputs, outputs, attributes in self.nodes:
            options: dict[str, Any] = {
                k: x.proto() if isinstance(x, Body) else x for k, x in attributes.items()
            }
            options.setdefault("name", outputs[0])  # older onnxruntimes need them to differ
            nodes.append(helper.make_node(kind, inputs, outputs, **options))
        given, results = ([port.proto() for port in side] for side in (self.inputs, self.outputs))
        constants = [numpy_helper.from_array(x, name) for name, x in self.constants.items()]
        return helper.make_graph(nodes, PRODUCER, given, results, constants)


class Graph:
    """Equal constants are stored once, and equal operations on equal values are done once."""

    def __init__(self) -> None:
        self.root = self._body = Body()
        self._numbers = itertools.count()
        self._known: ChainMap[Any, Any] = ChainMap()

    def __call__(self, kind: str, *inputs: Any, **attributes: Any) -> str:
        """The output of an operator. An input is a name, or else the value of a constant."""
        return self.several(1, kind, *inputs, **attributes)[0]

    def several(self, count: int, kind: str, *inputs: Any, **attributes: Any) -> list[str]:
        """The outputs of an operator that has so many."""
        names = [x if isinstance(x, str) else self.constant(x) for x in inputs]
        hashable = ((k, tuple(x) if isinstance(x, list) else x) for k, x in attributes.items())
        if (key := (kind, *names, *hashable)) not in self._known:
            self._known[key] = [self._fresh() for _ in range(count)]
            self._body.nodes.append(Node(kind, names, self._known[key], attributes))
        return self._known[key]

    def constant(self, value: Any, dtype: DTypeLike | None = None) -> str:
        """Large ones serve every body. Small ones stay in theirs, which then starts faster."""
        array = np.asarray(value, dtype, order="C")
        contents = repr(array.tolist()).encode() if array.dtype == object else array.data
        key = array.dtype.str, array.shape, hashlib.sha256(contents).digest()
        local = array.size <= _LOCAL_NUMBERS
        body, known = (
            (self._body, self._known.maps[0]) if local else (self.root, self._known.maps[-1])
        )
        if key not in known:
            known[key] = self._fresh()
            body.constants[known[key]] = array.copy()
        return known[key]

    def text(self, value: str | list[str]) -> str:
        """A constant of one string, or of several."""
        return self.constant(value, object)

    def cast(self, value: str, dtype: DTypeLike) -> str:
        """To this type."""
        return self("Cast", value, to=element_type(dtype))

    def any(self, flags: str) -> str:
        """Whether any is true."""
        return self("Greater", self("ReduceSum", self.cast(flags, np.int64), keepdims=0), 0)

    def input(self, dtype: DTypeLike, shape: Sequence[int | str], name: str = "") -> str:
        """The next one of the present body."""
        self._body.inputs.append(Port(name or self._fresh(), dtype, shape))
        return self._body.inputs[-1].name

    def output(
        self, value: str, dtype: DTypeLike, shape: Sequence[int | str] | None = None, name: str = ""
    ) -> None:
        """The next one of the present body."""
        self._body.outputs.append(port := Port(name or self._fresh(), dtype, shape))
        self._body.nodes.append(Node("Identity", [value], [port.name], {}))

    @contextmanager
    def body(self) -> Iterator[Body]:
        """Whatever is added meanwhile belongs to a new body, for a `Loop` or an `If`."""
        around = self._body, self._known
        self._body, self._known = Body(), self._known.new_child()
        try:
            yield self._body
        finally:
            self._body, self._known = around

    def size(self) -> int:
        """About its bytes, found without a message, as one that is too large cannot be made."""
        self.root.prune()
        tables = (node.attributes.get("keys_strings", ()) for node in self.root.nodes)
        text = sum(len(key.encode()) + _ENTRY_BYTES for keys in tables for key in keys)
        arrays = sum(x.nbytes for x in self.root.constants.values())
        return text + arrays + _NODE_BYTES * next(self._numbers)

    def model(self) -> onnx.ModelProto:
        """The finished graph."""
        self.root.prune()
        model = helper.make_model(
            replace(self.root, constants={}).proto(),
            opset_imports=[helper.make_opsetid(*each) for each in _OPSETS.items()],
            ir_version=_IR_VERSION,
            producer_name=PRODUCER,
            producer_version=ldr.__version__,
        )
        for name, array in self.root.constants.items():  # last, as each step above makes a copy
            model.graph.initializer.append(numpy_helper.from_array(array, name))
        return model

    def _fresh(self) -> str:
        """The names of columns are trimmed, so none begins with a space."""
        return f" {next(self._numbers)}"


def element_type(dtype: DTypeLike) -> int:
    """ONNX's number for a type of NumPy's."""
    return helper.np_dtype_to_tensor_dtype(np.dtype(dtype))
