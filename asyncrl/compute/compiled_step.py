"""Calling a compiled step through AOTInductor's C interface. torch's own loader would hold the GIL."""

import ctypes
import weakref
from ctypes import c_size_t, c_void_p
from pathlib import Path

import torch
from torch import Tensor

from asyncrl.compute.tensors import Tensors, unstacked
from asyncrl.compute.tracing import Trace

_pointer_in = ctypes.PYFUNCTYPE(c_void_p, ctypes.py_object, c_void_p)(
    ("PyCapsule_GetPointer", ctypes.pythonapi)
)
_capsule_of = ctypes.PYFUNCTYPE(ctypes.py_object, c_void_p, c_void_p, c_void_p)(
    ("PyCapsule_New", ctypes.pythonapi)
)


class CompiledStep:
    def __init__(self, library: Path, trace: Trace) -> None:
        self._trace, self._library, self._model = trace, ctypes.CDLL(str(library)), c_void_p()
        create = self._library.AOTInductorModelContainerCreateWithDevice
        if create(ctypes.byref(self._model), c_size_t(1), b"cpu", None):
            raise RuntimeError(f"{library} could not be loaded")
        weakref.finalize(self, self._library.AOTInductorModelContainerDelete, self._model).atexit = False

    def __call__(self, minibatches: Tensors) -> list[Tensors]:
        """Take a step on each of the stacked minibatches."""
        trace = self._trace
        tensors = [minibatches[name].contiguous() for name in trace.columns] + trace.state + trace.constants
        inputs, outputs = _handles(tensors), (c_void_p * len(trace.metrics))()
        run = self._library.AOTInductorModelContainerRunSingleThreaded  # which means: by one caller
        if run(self._model, inputs, c_size_t(len(inputs)), outputs, c_size_t(len(outputs)), None, None):
            raise RuntimeError("the compiled step failed")
        metrics = unstacked(dict(zip(trace.metrics, _tensors(outputs), strict=True)))
        return metrics or [{} for _ in tensors[0]]


def _handles(tensors: list[Tensor]) -> "ctypes.Array[c_void_p]":
    """The call that is given them frees them."""
    capsules = torch._C._aoti.unsafe_alloc_void_ptrs_from_tensors(tensors)
    return (c_void_p * len(capsules))(*[_pointer_in(capsule, None) for capsule in capsules])


def _tensors(handles: "ctypes.Array[c_void_p]") -> list[Tensor]:
    capsules = [_capsule_of(handle, None, None) for handle in handles]
    return torch._C._aoti.alloc_tensors_by_stealing_from_void_ptrs(capsules)
