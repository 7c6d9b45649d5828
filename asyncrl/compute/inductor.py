"""Compiling a traced step with AOTInductor, into a library that takes any number of steps in one call.

Only the compiler's process imports this. The loop is in the library so that the learner seldom needs the GIL.
"""

import math
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from torch._inductor import aot_compile, cpp_builder, exc, ir, lowering, mkldnn_ir
from torch.overrides import TorchFunctionMode

from asyncrl.compute.tracing import Layout, Program

_OPTIONS = {
    "compile_threads": 1,
    "cpp.vec_isa_ok": True,  # or it would compile a probe for each instruction set
    "aot_inductor.precompile_headers": False,
    "pattern_matcher": False,  # its rewrites of oneDNN's operators fail inside a loop
    "allow_buffer_reuse": torch.__version__ >= "2.13",  # as does this, in 2.11
}
_EXAMPLE_STEPS = 7


def build(program: Program, *, is_parallel: bool) -> Path:
    """A parallel library uses as many threads as torch has when it is called."""

    def example(layout: Layout) -> Tensor:
        return torch.empty_strided(layout.shape, layout.strides, dtype=layout.dtype)

    try:
        cpp_builder.get_cpp_compiler()
    except exc.InvalidCxxCompiler:
        raise RuntimeError("no C++ compiler works: install g++, or name one in CXX") from None
    if hasattr(torch.ops.mkldnn, "_linear_pointwise"):
        lowering.lowerings[torch.ops.mkldnn._linear_pointwise.default] = _onednn_with_changing_weights
    columns = [torch.empty(_EXAMPLE_STEPS, *layout.shape, dtype=layout.dtype) for layout in program.columns]
    inputs = columns, [*map(example, program.state)], [*map(example, program.constants)]
    sizes: Any = torch.export.ShapesCollection()  # type: ignore[no-untyped-call]
    steps = torch.export.Dim("steps")
    for column in columns:
        sizes[column] = {0: steps}
    exported = torch.export.export(_Loop(program), inputs, dynamic_shapes=sizes, strict=False)
    options = _OPTIONS | {"cpp.threads": 1, "cpp.dynamic_threads": is_parallel}
    return Path(str(aot_compile(exported.module(check_guards=False), inputs, options=options)))


class _Loop(nn.Module):
    """Its columns and its metrics have one more axis than the step's."""

    def __init__(self, program: Program) -> None:
        super().__init__()
        names: dict[str, Any] = {"torch": torch, "device": torch.device, "inf": math.inf, "nan": math.nan}
        exec(program.source, names)
        self._step, self._metrics = names["forward"], program.metrics

    def forward(self, columns: list[Tensor], state: list[Tensor], constants: list[Tensor]) -> list[Tensor]:
        def goes_on(index: Tensor, *others: Tensor) -> Tensor:
            return index < others[-1].shape[0]

        def step(index: Tensor, *others: Tensor) -> tuple[Tensor, ...]:
            """A loop's body may use only its arguments, and may change none."""
            rest, row = iter(others), index[None]
            vectors, metrics, constants, columns = ([next(rest) for _ in group] for group in groups)
            copies = [tensor.clone() for tensor in _unpacked(vectors, state)]
            with _PlainOperators():
                results = self._step(None, [column[row][0] for column in columns], copies, constants)
            metrics = [m.index_put((row,), result[None]) for m, result in zip(metrics, results, strict=True)]
            return index + 1, *_packed(copies), *metrics

        metrics = [torch.zeros(columns[0].shape[0], *m.shape, dtype=m.dtype) for m in self._metrics]
        vectors = _packed(state)
        groups = vectors, metrics, constants, columns
        start = torch.zeros((), dtype=torch.int64), *vectors, *metrics
        _, *end = torch.ops.higher_order.while_loop(goes_on, step, start, (*constants, *columns))
        for tensor, new in zip(state, _unpacked(end[: len(vectors)], state), strict=True):
            tensor.copy_(new)
        return [*end[len(vectors) :]]


def _packed(tensors: list[Tensor]) -> list[Tensor]:
    """One vector for each dtype, since the loop pays for each tensor that it carries."""
    dtypes = dict.fromkeys(tensor.dtype for tensor in tensors)
    return [torch.cat([t.flatten() for t in tensors if t.dtype is dtype]) for dtype in dtypes]


def _unpacked(vectors: list[Tensor], like: list[Tensor]) -> list[Tensor]:
    sizes = {v.dtype: [tensor.numel() for tensor in like if tensor.dtype is v.dtype] for v in vectors}
    pieces = {v.dtype: iter(v.split_with_sizes(sizes[v.dtype])) for v in vectors}
    return [next(pieces[tensor.dtype]).view(tensor.shape) for tensor in like]


class _PlainOperators(TorchFunctionMode):
    """Spells out torch's kernels that change lists of tensors, which Inductor cannot put in a loop."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        plain: Any = {torch.ops.aten._fused_adam_: _adam, torch.ops.aten._foreach_lerp_: _lerp}
        return plain.get(getattr(func, "overloadpacket", None), func)(*args, **kwargs or {})


def _adam(*groups: list[Tensor], lr: Tensor, beta1: float, beta2: float, eps: float, **options: Any) -> None:
    parameters, gradients, momenta, variances, _, steps = groups
    counts, is_skipped = torch.stack(steps), options["found_inf"] == 1
    # Stacking makes Inductor store them. Otherwise it works out the powers anew for each weight.
    rates, corrections = torch.stack([lr / (1 - beta1**counts), (1 - beta2**counts).rsqrt()])
    for index, (parameter, momentum, variance) in enumerate(zip(parameters, momenta, variances, strict=True)):
        gradient = gradients[index] * (1 / options["grad_scale"])
        new_momentum = beta1 * momentum + (1 - beta1) * gradient
        new_variance = beta2 * variance + (1 - beta2) * gradient * gradient
        moved = parameter - rates[index] * new_momentum / (new_variance.sqrt() * corrections[index] + eps)
        for tensor, new in (parameter, moved), (momentum, new_momentum), (variance, new_variance):
            tensor.copy_(torch.where(is_skipped, tensor, new))


def _lerp(tensors: list[Tensor], towards: list[Tensor], share: float) -> None:
    for tensor, end in zip(tensors, towards, strict=True):
        tensor.lerp_(end, share)


def _onednn_with_changing_weights(*arguments: Any) -> Any:
    """Inductor's own lowering takes only constant weights."""
    return ir.TensorBox.create(mkldnn_ir.LinearUnary.create(*arguments))  # type: ignore[no-untyped-call]
