"""Chunks as the tensors that a loss reads."""

import math
from collections.abc import Iterator
from itertools import groupby
from typing import Self

import torch
from msgspec import Struct
from msgspec.structs import replace
from torch import Tensor

from asyncrl.actors.memory_trim import trim_heap
from asyncrl.compute.tensors import Tensors, send, unstacked
from asyncrl.episodes.chunks import LARGE_BATCH_BYTES, Array, Chunks
from asyncrl.policies.batched import mask_tensor
from asyncrl.policies.normalizer import Statistics, normalize_batch

_ROWS_AT_ONCE, _NUMBERS_AT_ONCE = 1024, 4 << 20
_PARTS_AT_ONCE = 32


class Batch(Struct):
    """S steps and their S + C observations, on the learner's device."""

    inputs: Tensors
    """For each observation: what the network takes."""
    rows: Tensor
    """For each step: the row of its observation. The next row is the observation that followed."""
    masks: Tensor | None
    """This and all that follow have one row for each step."""
    samples: Tensors
    behaviour_log_probs: Tensor
    rewards: Tensor
    is_terminal: Tensor
    is_last: Tensor
    pending: Statistics = {}
    """What `inputs` have yet to be normalised with. It is empty by the time that `update` gets the batch,
    unless the algorithm `normalizes_minibatches` and the batch is large."""

    @classmethod
    def from_chunks(cls, chunks: Chunks, device: torch.device) -> Self:
        def tensor(array: Array) -> Tensor:
            return send(torch.from_numpy(array), device)

        rows = chunks.step_rows
        masks = mask_tensor(chunks.masks.take(rows, 0))
        return cls(
            inputs={name: tensor(column) for name, column in (chunks.observations | chunks.inputs).items()},
            rows=tensor(rows),
            masks=None if masks is None else send(masks, device),
            samples={name: tensor(column) for name, column in chunks.samples.items()},
            behaviour_log_probs=tensor(chunks.log_probs),
            rewards=tensor(chunks.rewards),
            is_terminal=tensor(chunks.is_terminal),
            is_last=tensor(chunks.is_last),
        )

    def normalized(self, statistics: Statistics, *, may_defer: bool) -> Self:
        device = self.rows.device
        statistics = {name: (a.to(device), b.to(device)) for name, (a, b) in statistics.items()}
        if may_defer and sum(self.inputs[name].numel() for name in statistics) > _NUMBERS_AT_ONCE:
            return replace(self, pending=statistics)
        return replace(self, inputs=normalize_batch(self.inputs, statistics))

    def input_stacks(self, rows: Tensor, most_rows: int, others: Tensors) -> Iterator[Tensors]:
        """`stacks(select(inputs, rows) | others, most_rows)`, normalised. Each overwrites the one before."""
        most_parts = max(1, _NUMBERS_AT_ONCE // (most_rows * _numbers_in_row(self.inputs)))
        held = {name: column.new_empty(0) for name, column in self.inputs.items()}
        is_large = rows.is_cpu and sum(column.nbytes for column in self.inputs.values()) > LARGE_BATCH_BYTES
        for stack in stacks({"rows": rows} | others, most_rows, most_parts):
            if is_large:
                trim_heap()  # or the holes that each part's work leaves would add up
            chosen = stack.pop("rows")
            for name, column in self.inputs.items():
                torch.index_select(column, 0, chosen.flatten(), out=held[name].resize_(0))
            normalized = normalize_batch(held, self.pending, may_overwrite=True)
            yield {
                name: torch.unflatten(column, 0, chosen.shape) for name, column in normalized.items()
            } | stack

    def discounts(self, gamma: float) -> Tensor:
        """Gamma, or 0 where the episode terminated."""
        return (~self.is_terminal).double() * gamma


def select(columns: Tensors, rows: Tensor) -> Tensors:
    return {name: column.index_select(0, rows) for name, column in columns.items()}


def split(columns: Tensors, most_rows: int) -> list[Tensors]:
    """Views of all the rows, in as few parts as `most_rows` allows."""
    return [part for stack in stacks(columns, most_rows) for part in unstacked(stack)]


def stacks(columns: Tensors, most_rows: int, most_parts: int = _PARTS_AT_ONCE) -> Iterator[Tensors]:
    """The parts of `split`, with those of one size stacked. All but the last two have `most_rows`."""
    rows = len(next(iter(columns.values())))
    full, odd = divmod(rows, most_rows)
    sizes = [most_rows] * full + [odd] * (odd > 0)
    if full and odd:
        sizes[-2:] = math.ceil((most_rows + odd) / 2), (most_rows + odd) // 2
    start, most_parts = 0, min(most_parts, _PARTS_AT_ONCE)
    for size, run in groupby(sizes):
        for left in range(len(list(run)), 0, -most_parts):
            shape = min(left, most_parts), size
            part, start = slice(start, start + math.prod(shape)), start + math.prod(shape)
            yield {name: torch.unflatten(column[part], 0, shape) for name, column in columns.items()}


def rows_at_once(columns: Tensors) -> int:
    """For passes without gradients, so that they take bounded memory however large the rows are."""
    return max(1, min(_ROWS_AT_ONCE, _NUMBERS_AT_ONCE // _numbers_in_row(columns)))


def _numbers_in_row(columns: Tensors) -> int:
    return max(1, sum(math.prod(column.shape[1:]) for column in columns.values()))
