"""A stand-in for a GPU. It computes on the CPU, and refuses what CUDA would refuse."""

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves, tree_map_only

CUDA = torch.device("cuda", 0)
_SHOWN = {Tensor.device.__get__: CUDA, Tensor.is_cpu.__get__: False, Tensor.is_cuda.__get__: True}
_MAY_MIX = Tensor.copy_, Tensor.expand_as, Tensor.data.__set__
_MAY_MIX += torch._has_compatible_shallow_copy_type, torch._C._nn._parse_to


def _is_there(x):
    return isinstance(x, Tensor) and getattr(x.untyped_storage(), "on_gpu", False)


def _placed(x):
    x.untyped_storage().on_gpu = True
    return x


class FakeGPU(TorchFunctionMode):
    """A tensor's storage is marked while it is supposed to be there."""

    def __torch_function__(self, function, types, given=(), named=None):
        named = named or {}
        tensors = [x for x in tree_leaves((given, named)) if isinstance(x, Tensor)]
        there = any(map(_is_there, tensors))
        if function is Tensor.pin_memory:
            return given[0]
        if function is Tensor.cpu:
            return given[0].clone() if there else given[0]
        if function is Tensor.to:
            device, dtype, *_ = torch._C._nn._parse_to(*given[1:])
            target = any(map(_is_there, given[1:])) or (device.type == "cuda" if device else there)
            copy = named.get("copy", False) or target != _is_there(given[0])
            result = given[0].to(dtype or given[0].dtype, copy=copy)
            return _placed(result) if target else result
        if named.get("device") and torch.device(named["device"]).type == "cuda":
            return tree_map_only(Tensor, _placed, function(*given, **named | {"device": "cpu"}))
        if not there or function in _MAY_MIX:
            return function(*given, **named)
        if function in _SHOWN:
            return _SHOWN[function]
        assert function not in (Tensor.numpy, Tensor.__array__), "NumPy cannot read a GPU's tensor"
        if function in (Tensor.__getitem__, Tensor.__setitem__):  # whose indices may be anywhere
            assert _is_there(given[0]), "a CPU's tensor is indexed by, or set from, a GPU's"
        else:
            assert all(_is_there(x) or not x.ndim for x in tensors), f"{function} mixes devices"
        return tree_map_only(Tensor, _placed, function(*given, **named))
