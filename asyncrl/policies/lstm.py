"""The LSTM of a recurrent policy."""

import math

import torch
from torch import Tensor, nn
from torch.nn.functional import pad

from asyncrl.compute.layers import Linear

STATE = "lstm state"
"""The column of the state before each observation. It is recorded when acting, so it crosses chunks."""
CONTINUES = "continues"
"""In training, the column that says whether a row's observation came right after that of the row before."""


class Lstm(nn.Module):
    def __init__(self, inputs: int, size: int, sequence_steps: int) -> None:
        super().__init__()
        self.size, self.sequence_steps = size, sequence_steps
        # Orthogonal weights would spread a few inputs so thinly over the gates that little is remembered.
        self.from_input = Linear(inputs, 4 * size, gain=math.sqrt(max(1, 4 * size / inputs)))
        self.from_state = Linear(size, 4 * size, gain=1)

    def forward(self, x: Tensor, states: Tensor, continues: Tensor | None) -> tuple[Tensor, Tensor]:
        """The output for each row; and when acting, where no row continues another, the states after them.

        In training the rows are cut into sequences of `sequence_steps`, with no regard for episodes. The
        state is from `states` where a sequence begins or a row does not continue. Only the end is padded.
        """
        gates = self.from_input(x)
        if continues is None:
            hidden, cell = self._step(gates, *states.chunk(2, 1))
            return hidden, torch.cat([hidden, cell], 1)
        gates_at, continues_at = self._by_time(gates), self._by_time(continues.unsqueeze(1))
        hidden_at, cell_at = map(self._by_time, states.chunk(2, 1))
        hidden, cell, outputs = hidden_at[0], cell_at[0], []
        for t, goes_on in enumerate(continues_at):
            if t:
                hidden = torch.where(goes_on, hidden, hidden_at[t])
                cell = torch.where(goes_on, cell, cell_at[t])
            hidden, cell = self._step(gates_at[t], hidden, cell)
            outputs.append(hidden)
        return torch.stack(outputs, 1).flatten(0, 1)[: len(x)], states

    def _step(self, gates: Tensor, hidden: Tensor, cell: Tensor) -> tuple[Tensor, Tensor]:
        gates = (gates + self.from_state(hidden)).sigmoid()
        input_gate, forget_gate, output_gate, candidate = gates.chunk(4, 1)
        # The candidate becomes a tanh, out of the one call to sigmoid.
        cell = torch.addcmul(forget_gate * cell, input_gate, 2 * candidate - 1)
        return output_gate * cell.tanh(), cell

    def _by_time(self, rows: Tensor) -> tuple[Tensor, ...]:
        padded = pad(rows, (0, 0, 0, -len(rows) % self.sequence_steps))
        return padded.unflatten(0, (-1, self.sequence_steps)).unbind(1)  # type: ignore[no-untyped-call,no-any-return]
