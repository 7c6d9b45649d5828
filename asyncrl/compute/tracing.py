"""Recording one eager step as the list of torch's operators that it ran, backward and Adam included.

torch's own tracers patch `nn.Module` for the whole process, and take seconds to import. This one only
watches its own thread.
"""

import operator
from collections.abc import Callable, Hashable
from typing import Any, NamedTuple

import torch
from torch import Tensor, fx
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode, _get_current_dispatch_mode_stack

from asyncrl.compute.tensors import Tensors

aten = torch.ops.aten
_READS_VALUES = {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape}


class Layout(NamedTuple):
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    dtype: torch.dtype


class Program(NamedTuple):
    """A step as plain values."""

    source: str
    """Defines `forward(_, columns, state, constants)`, which changes `state` and returns the metrics."""
    columns: list[Layout]
    state: list[Layout]
    constants: list[Layout]
    metrics: list[Layout]


class Trace(NamedTuple):
    """A program, and what to run it on."""

    program: Program
    columns: list[str]
    """Those of the minibatch that the step read."""
    state: list[Tensor]
    """The live tensors that it changed."""
    constants: list[Tensor]
    """Those that it only read. Others may change them between steps."""
    metrics: list[str]
    is_random: bool
    reads_values: bool
    """Whether Python saw what a tensor held, so that the next step may run other operators."""

    def repeats(self, other: "Trace") -> bool:
        """Whether it runs the same operators on the same tensors. A constant may be made anew."""
        if self.program != other.program:
            return False
        constants = zip(self.constants, other.constants, strict=True)
        is_same_state = [*map(_address, self.state)] == [*map(_address, other.state)]
        return is_same_state and all(_address(a) == _address(b) or a.equal(b) for a, b in constants)


def trace(step: Callable[[Tensors], Tensors], minibatch: Tensors) -> tuple[Tensors, Trace | Exception]:
    """Take the step. Return its metrics, and its trace or else why there is none."""
    recorder = _Recorder()
    minibatch = {name: c.clone(memory_format=torch.contiguous_format) for name, c in minibatch.items()}
    columns = {name: recorder.node_of(column) for name, column in minibatch.items()}
    with recorder, _ExportWatcher(recorder):
        metrics = step(minibatch)
    return metrics, recorder.error or recorder.finish(columns, metrics)


def is_tracing() -> bool:
    return any(isinstance(mode, _Recorder) for mode in _get_current_dispatch_mode_stack())


class _ExportWatcher(TorchFunctionMode):
    """Notices values that leave a tensor by way of no operator."""

    def __init__(self, recorder: "_Recorder") -> None:
        self._recorder = recorder

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        self._recorder.has_exported |= getattr(func, "__name__", "") in ("tolist", "numpy", "__array__")
        return func(*args, **kwargs or {})


class _Recorder(TorchDispatchMode):
    def __init__(self) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.error: Exception | None = None
        self.has_exported = False
        self._graph = fx.Graph()
        self._arguments = [self._graph.placeholder(name) for name in ("columns", "state", "constants")]
        self._nodes: dict[Hashable, fx.Node] = {}
        self._tensors: dict[fx.Node, Tensor] = {}
        """Held so that no address is used twice."""
        self._inputs: list[fx.Node] = []
        self._written: set[int] = set()
        self._tags: set[torch.Tag] = set()

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # or the first operator would import it

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        func = aten.lift_fresh_copy.default if func is aten.lift_fresh.default else func
        result = func(*args, **kwargs or {})
        try:
            self._add(func, args, kwargs or {}, result)
        except Exception as error:  # as for a sparse tensor. The step itself must go on.
            self.error = error
        return result

    def node_of(self, tensor: Tensor) -> fx.Node:
        """A tensor that no operator has made is an input, or a view of one."""
        if node := self._nodes.get(_identity(tensor)):
            return node
        if tensor._base is None:
            self._inputs.append(node := self._graph.call_function(operator.getitem))
        else:
            view = self.node_of(tensor._base), [*tensor.shape], [*tensor.stride()], tensor.storage_offset()
            node = self._graph.call_function(aten.as_strided.default, view)
        self._bind(node, tensor)
        return node

    def finish(self, columns: dict[str, fx.Node], metrics: Tensors) -> Trace:
        self._graph.output([self.node_of(value) for value in metrics.values()])
        read = {name: node for name, node in columns.items() if node.users}
        for name in columns.keys() - read.keys():
            self._graph.erase_node(columns[name])
        others = [node for node in self._inputs if node not in columns.values()]
        state = [node for node in others if _address(self._tensors[node]) in self._written]
        groups = [*read.values()], state, [node for node in others if node not in state]
        for argument, nodes in zip(self._arguments, groups, strict=True):
            for place, node in enumerate(nodes):
                node.args = argument, place
        tensors = [[self._tensors[node] for node in nodes] for nodes in groups]
        layouts = ([*map(_layout, group)] for group in (*tensors, [*metrics.values()]))
        program = Program(self._graph.python_code("self").src, *layouts)
        is_random = torch.Tag.nondeterministic_seeded in self._tags
        reads_values = self.has_exported or not _READS_VALUES.isdisjoint(self._tags)
        return Trace(program, [*read], tensors[1], tensors[2], [*metrics], is_random, reads_values)

    def _add(self, func: Any, args: Any, kwargs: Any, result: object) -> None:
        for place, argument in enumerate(func._schema.arguments):
            if argument.alias_info and argument.alias_info.is_write:
                written = args[place] if place < len(args) else kwargs.get(argument.name)
                _map_tensors(lambda tensor: self._written.add(_address(tensor)), written)
        self._tags.update(func.tags)
        self._bind(self._graph.call_function(func, *_map_tensors(self.node_of, (args, kwargs))), result)

    def _bind(self, node: fx.Node, value: object) -> None:
        if isinstance(value, Tensor):
            self._tensors[node] = value
            self._nodes.setdefault(_identity(value), node)
        elif isinstance(value, list | tuple):
            for place, item in enumerate(value):
                self._bind(self._graph.call_function(operator.getitem, (node, place)), item)


def _map_tensors(function: Callable[[Tensor], Any], tree: Any) -> Any:
    return fx.node.map_aggregate(tree, lambda leaf: function(leaf) if isinstance(leaf, Tensor) else leaf)


def _address(tensor: Tensor) -> int:
    return int(tensor.untyped_storage()._cdata)


def _layout(tensor: Tensor) -> Layout:
    return Layout(tuple(tensor.shape), tensor.stride(), tensor.dtype)


def _identity(tensor: Tensor) -> Hashable:
    """Autograd hands over new objects for the same memory."""
    return _address(tensor), tensor.storage_offset(), _layout(tensor)
