"""A pretend CUDA device. Its tensors are CPU tensors with a mark, and the calls that a real GPU refuses raise."""

import torch
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_map

CPU, GPU = torch.device("cpu"), torch.device("cuda", 0)
# These take tensors from either device, and the result lies where the first one does.
ACROSS = {"copy_", "new_tensor", "__getitem__", "__setitem__", "__set__", "_has_compatible_shallow_copy_type"}


def on_gpu(tensor):
    return getattr(tensor.untyped_storage(), "on_fake_gpu", False)  # so views share the mark


def leaves(nested):
    """Several times as fast as torch's tree_leaves, which matters at every call of torch."""
    if isinstance(nested, dict):
        nested = list(nested.values())
    return [leaf for part in nested for leaf in leaves(part)] if isinstance(nested, list | tuple) else [nested]


def tensors(nested):
    return [leaf for leaf in leaves(nested) if isinstance(leaf, torch.Tensor)]


def is_device(value):
    return isinstance(value, torch.device) or (isinstance(value, str) and value in ("cpu", "cuda"))


class FakeGpu(TorchFunctionMode):
    calls_on_gpu = 0

    def __torch_function__(self, func, types, args=(), kwargs=None):
        name, kwargs = func.__name__, kwargs or {}
        if name in ("device", "_parse_to"):  # they name a device, and make no tensor
            return func(*args, **kwargs)
        if func == torch.Tensor.device.__get__:
            return GPU if on_gpu(args[0]) else CPU

        inputs = tensors((args, kwargs))
        named = [torch.device(value) for value in leaves((args, kwargs)) if is_device(value)]
        if name == "cpu" or named:
            to_gpu = bool(named) and named[0].type == "cuda"
            args, kwargs = tree_map(lambda value: CPU if is_device(value) else value, (args, kwargs))
            result = func(*args, **kwargs)
            if not (inputs and on_gpu(result) == to_gpu):
                result = result.clone()  # a move shares no memory with its source
        else:
            to_gpu = self.check(name, inputs, kwargs)
            result = func(*args, **kwargs)
        self.calls_on_gpu += to_gpu
        for tensor in tensors(result) if to_gpu else []:
            tensor.untyped_storage().on_fake_gpu = True
        return result

    def check(self, name, inputs, kwargs):
        """Whether the result is on the GPU."""
        if not any(map(on_gpu, inputs)):
            return False
        if name in ("numpy", "__array__") and not kwargs.get("force"):
            raise TypeError("cannot convert a GPU tensor to NumPy")
        if name == "__getitem__" and not on_gpu(inputs[0]):
            raise RuntimeError("a CPU tensor has GPU indices")
        if name in ACROSS:
            return on_gpu(inputs[0])
        if any(tensor.ndim > 0 and not on_gpu(tensor) for tensor in inputs):  # a CPU scalar goes with anything
            raise RuntimeError(f"{name} got tensors on two devices")
        return True
