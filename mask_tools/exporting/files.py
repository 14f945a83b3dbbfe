"""Turns a module into the bytes of a .pt2 or .onnx file, for any batch size, and runs such bytes.

All stays in memory, since torch's own writer aborts the process on a full disk.
"""

import io
import logging
import warnings
from collections.abc import Callable

import numpy as np
import torch
from torch import nn

from mask_tools.errors import InputError
from mask_tools.optional import needs_extra

Arrays = dict[str, np.ndarray]
Runner = Callable[[Arrays], list[np.ndarray]]

MOST_ONNX_BYTES = 1_500_000_000  # of weights. The format holds 2 GB in one file


def traced(module: nn.Module, example: Arrays) -> torch.export.ExportedProgram:
    tensors = tuple(torch.from_numpy(array.copy()) for array in example.values())
    batch = torch.export.Dim("batch", max=2**31)  # torch 2.6 needs a limit
    shapes = (tuple({0: batch} for _ in tensors),)
    try:
        with torch.no_grad():
            return torch.export.export(module, tensors, dynamic_shapes=shapes, strict=False)
    except Exception as error:  # torch has many kinds for this
        raise InputError(
            "torch.export cannot trace the script's Agent.act for any batch size. Keep it to tensor operations, with "
            f"no branch on a tensor's value and no len(), or use the script's `load`. {error}"
        ) from error


def as_pt2(module: nn.Module, example: Arrays) -> bytes:
    file = io.BytesIO()
    with warnings.catch_warnings(action="ignore"):  # of torch's own deprecations
        torch.export.save(traced(module, example), file)
    return file.getvalue()


def as_onnx(module: nn.Module, example: Arrays, outputs: list[str]) -> bytes:
    with needs_extra("onnx"):
        import onnx
        import onnxscript  # noqa: F401
    size = sum(tensor.nbytes for tensor in (*module.parameters(), *module.buffers()))
    if size > MOST_ONNX_BYTES:
        raise InputError(f"the weights take {size:,} bytes, and an .onnx file at most {MOST_ONNX_BYTES:,}: use .pt2")
    logging.getLogger("torch.onnx").setLevel(logging.ERROR)  # it lists the packages that it could do without
    with warnings.catch_warnings(action="ignore"):  # of torch's own deprecations
        # Unless it is told to optimise, torch 2.6 splits a mask with an operator that onnxruntime lacks for bools.
        converted = torch.onnx.export(traced(module, example), dynamo=True, optimize=True, verbose=False)
    assert converted is not None

    # Torch names values after operators, such as `view`, and so may a Dict's key be. The prefix keeps them apart.
    model = onnx.compose.add_prefix(converted.model_proto, "policy/", rename_functions=False, inplace=True)
    for value, name in zip(model.graph.input, example):
        model.graph.node.insert(0, onnx.helper.make_node("Identity", [name], [value.name]))
        value.name = name
    for value, name in zip(model.graph.output, outputs):
        model.graph.node.append(onnx.helper.make_node("Identity", [value.name], [name]))
        value.name = name
    return model.SerializeToString()


def pt2_runner(content: bytes) -> Runner:
    with warnings.catch_warnings(action="ignore"):  # of the read-only buffer that torch reads the weights from
        module = torch.export.load(io.BytesIO(content)).module()

    def run(inputs: Arrays) -> list[np.ndarray]:
        outputs = module(*map(torch.from_numpy, inputs.values()))
        return [output.numpy() for output in (outputs if isinstance(outputs, tuple) else [outputs])]

    return run


def onnx_runner(content: bytes) -> Runner:
    with needs_extra("onnx"):
        import onnxruntime
    session = onnxruntime.InferenceSession(content, providers=["CPUExecutionProvider"])
    return lambda inputs: session.run(None, inputs)
