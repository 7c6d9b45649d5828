"""A CUDA device for a CPU build of torch, on which the product's code runs unchanged.

Data stays in CPU memory, and a storage is on the GPU if it carries a mark. The device refuses what CUDA
refuses: mixed devices, `.numpy()`, and waiting for the device or copying pageable memory in a capture. It
checks the order of streams with vector clocks. Its graphs record operators without their effects, and replay
them on the same storages.
"""

import threading
from collections import Counter
from contextlib import contextmanager
from unittest import mock

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes
from torch.utils._pytree import tree_leaves, tree_map_only

aten = torch.ops.aten
DEVICE_ATTRIBUTES = {"device": torch.device("cuda", 0), "is_cpu": False, "is_cuda": True}
WAITING_OPERATORS = {aten._local_scalar_dense, aten.nonzero, aten.masked_select, aten.equal, aten._unique2}
INDEXING_OPERATORS = {aten.index, aten.index_put_, aten._index_put_impl_}


class ThreadState(threading.local):
    stream = None
    creates_on_gpu = False
    is_transferring = False


thread = ThreadState()


@contextmanager
def thread_has(name, value):
    before = getattr(thread, name)
    setattr(thread, name, value)
    try:
        yield
    finally:
        setattr(thread, name, before)


class Stream:
    def __init__(self, device=None, priority=0):
        self.priority, self.clock = priority, Counter()
        self.capturing = None

    def wait_stream(self, other):
        self.clock |= other.clock


class OnStream:
    def __init__(self, stream):
        self.stream = stream

    def __enter__(self):
        self.before, thread.stream = thread.stream, self.stream

    def __exit__(self, *_):
        thread.stream = self.before


DEFAULT_STREAM = Stream()
host_clock = Counter()


def current_stream(device=None):
    return thread.stream or DEFAULT_STREAM


def tensors_in(*trees):
    return [leaf for leaf in tree_leaves(trees) if isinstance(leaf, Tensor)]


def storage_of(tensor):
    with torch._C.DisableTorchFunction():
        return tensor.untyped_storage()


def is_on_gpu(tensor):
    return type(tensor) in (Tensor, torch.nn.Parameter) and hasattr(storage_of(tensor), "last_write")


def wait_for_device(cause="synchronize"):
    stream = current_stream()
    if stream.capturing:
        stream.capturing.is_broken = True
        raise RuntimeError(f"CUDA error: operation not permitted when stream is capturing ({cause})")
    host_clock.update(stream.clock - host_clock)


def note_access(read, written):
    """Raises for a read that no wait has put after the last write."""
    stream = current_stream()
    stream.clock[stream] += 1
    for tensor in read:
        writer, time = getattr(storage_of(tensor), "last_write", None) or (stream, 0)
        assert max(stream.clock[writer], host_clock[writer]) >= time, "a race between two streams"
    for tensor in written:
        storage_of(tensor).last_write = stream, stream.clock[stream]


class CUDAGraph:
    generators = ()

    def register_generator_state(self, generator):
        self.generators += (generator,)

    def capture_begin(self, *_, **__):
        self.calls, self.overwritten, self.is_broken = [], {}, False
        current_stream().capturing = self

    def capture_end(self):
        current_stream().capturing = None
        with _disable_current_modes():
            while self.overwritten:  # a capture runs nothing
                _, (storage, before) = self.overwritten.popitem()
                storage.copy_(before)
        if self.is_broken:
            raise RuntimeError("CUDA error: operation failed due to a previous error during capture")

    def replay(self):
        with _disable_current_modes(), torch._C.DisableTorchFunction(), torch.no_grad():
            for operator, args, kwargs, results, written in self.calls:
                note_access(tensors_in(args, kwargs), written + results)
                for result, new in zip(results, tensors_in(operator(*args, **kwargs)), strict=False):
                    result.copy_(new)

    def save_contents(self, tensors):
        for storage in map(storage_of, tensors):
            if id(storage) not in self.overwritten:
                self.overwritten[id(storage)] = storage, storage.clone()

    def record(self, operator, args, kwargs, results, written):
        def captured(tensor):
            return tensor.detach() if is_on_gpu(tensor) else tensor.clone()  # a CPU scalar is frozen

        for tensor in results:
            storage_of(tensor).last_write = None
        self.calls.append((operator, *tree_map_only(Tensor, captured, (args, kwargs, results, written))))


def written_by(operator, args, kwargs):
    arguments = operator._schema.arguments
    values = dict(zip((argument.name for argument in arguments), args, strict=False)) | kwargs
    return tensors_in([values.get(a.name) for a in arguments if a.alias_info and a.alias_info.is_write])


def check_devices(operator, args, on_host, written):
    is_indexing = operator.overloadpacket in INDEXING_OPERATORS
    has_mask = is_indexing and any(index.dtype is torch.bool for index in tensors_in(args[1]))
    if operator.overloadpacket in WAITING_OPERATORS or has_mask:
        wait_for_device(str(operator))
    if on_host and (operator is aten.copy_.default or (is_indexing and is_on_gpu(args[0]))):
        wait_for_device("a copy between host and device")
    elif any(tensor.ndim for tensor in on_host) or not all(map(is_on_gpu, written)):
        raise RuntimeError(f"Expected all tensors to be on the same device, but found cpu too ({operator})")


class Operators(TorchDispatchMode):
    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        kwargs = kwargs or {}
        given = tensors_in(args, kwargs)
        on_host = [tensor for tensor in given if not is_on_gpu(tensor)]
        runs_on_gpu = len(on_host) < len(given) or (thread.creates_on_gpu and not given)
        if operator.is_view or not runs_on_gpu or thread.is_transferring:
            return operator(*args, **kwargs)
        written, graph = written_by(operator, args, kwargs), current_stream().capturing
        check_devices(operator, args, on_host, written)
        written = list(filter(is_on_gpu, written))
        if graph:
            graph.save_contents(written)
        returned = operator(*args, **kwargs)
        known = {id(storage_of(tensor)) for tensor in given}
        results = [tensor for tensor in tensors_in(returned) if id(storage_of(tensor)) not in known]
        if graph:
            graph.record(operator, args, kwargs, results, written)
        else:
            note_access(given, written + results)
        return returned


def transfer(tensor, *, to_gpu, non_blocking=False, dtype=None):
    if not (non_blocking and hasattr(storage_of(tensor), "is_pinned_for_gpu")):
        wait_for_device("a copy between host and device")
    with thread_has("is_transferring", True):
        result = tensor.to(copy=True, dtype=dtype)
    note_access([tensor], [result] if to_gpu else [])
    return result


def move(name, tensor, *args, copy=False, **kwargs):
    device, dtype, non_blocking, _ = torch._C._nn._parse_to(*(args if name == "to" else [name]), **kwargs)
    if tensors_in(args):
        to_gpu = is_on_gpu(args[0])
    else:
        to_gpu = is_on_gpu(tensor) if device is None else device.type == "cuda"
    if to_gpu != is_on_gpu(tensor):
        return transfer(tensor, to_gpu=to_gpu, non_blocking=non_blocking, dtype=dtype)
    return tensor.to(dtype=dtype, copy=copy, memory_format=kwargs.get("memory_format", torch.preserve_format))


class Generator(torch.Generator):
    def __new__(cls, device="cpu"):
        generator = super().__new__(cls)
        generator.is_cuda = torch.device(device).type == "cuda"
        return generator

    def __init__(self, device="cpu"):
        pass


class Functions(TorchFunctionMode):
    def __torch_function__(self, function, types, args=(), kwargs=None):
        kwargs, name = dict(kwargs or {}), getattr(function, "__name__", "")
        on_gpu = any(map(is_on_gpu, tensors_in(args, kwargs)))
        if on_gpu and name == "__get__" and getattr(function.__self__, "__name__", "") in DEVICE_ATTRIBUTES:
            return DEVICE_ATTRIBUTES[function.__self__.__name__]
        if on_gpu and name in ("numpy", "__array__", "pin_memory"):
            raise TypeError(f"{name} needs a tensor on the CPU, and this one is on cuda:0")
        if on_gpu and name == "tolist":
            return transfer(args[0], to_gpu=False).tolist()
        if name == "pin_memory" and hasattr(storage_of(args[0]), "is_pinned_for_gpu"):
            return args[0]
        if name == "pin_memory":
            pinned = args[0].clone()
            storage_of(pinned).is_pinned_for_gpu = True
            return pinned
        if name in ("to", "cpu", "cuda"):
            return move(name, *args, **kwargs)
        if kwargs.get("device") is not None and name != "_parse_to":
            on_gpu = torch.device(kwargs["device"]).type == "cuda"
            if on_gpu:
                kwargs["device"] = "cpu"
            if on_gpu and name in ("tensor", "as_tensor"):
                return transfer(function(*args, **kwargs), to_gpu=True)
        if kwargs.get("generator") is not None and getattr(kwargs["generator"], "is_cuda", False) != on_gpu:
            raise RuntimeError("Expected the generator to be on the tensor's device")
        graph = current_stream().capturing
        if graph and kwargs.get("generator") not in (None, *graph.generators):
            raise RuntimeError("Attempt to increase offset for a CUDA generator not in capture mode")
        with thread_has("creates_on_gpu", on_gpu):
            return function(*args, **kwargs)


@contextmanager
def simulated_cuda():
    """For this thread, and those that start meanwhile."""
    run = threading.Thread.run

    def run_with_the_device(self):
        with Functions(), Operators():
            run(self)

    def nothing(*_, **__):
        pass

    cuda = {
        "is_available": lambda: True,
        "device_count": lambda: 1,
        "set_device": nothing,
        "empty_cache": nothing,
        "synchronize": wait_for_device,
        "memory_reserved": lambda _: 0,
        "utilization": lambda _: 0,
        "default_generators": (torch.default_generator,),
        "Stream": Stream,
        "stream": OnStream,
        "set_stream": lambda stream: setattr(thread, "stream", stream),
        "current_stream": current_stream,
        "is_current_stream_capturing": lambda: bool(current_stream().capturing),
        "CUDAGraph": CUDAGraph,
    }
    with (
        mock.patch.multiple(torch.cuda, **cuda),
        mock.patch.object(torch._C, "_host_emptyCache", nothing, create=True),
        # A CUDA build would find one. Dynamo's tables need this function to differ from `nothing`.
        mock.patch.object(torch.accelerator, "current_accelerator", lambda *_, **__: None),
        mock.patch.object(torch, "Generator", Generator),
        mock.patch.object(threading.Thread, "run", run_with_the_device),
        Functions(),
        Operators(),
    ):
        yield
