"""A running mean and variance that are saved with the weights."""

import torch
from torch import Tensor, nn

SMALLEST_VARIANCE = 1e-8


class RunningMoments(nn.Module):
    """Kept in float64. With `memory`, older batches fade, so that about that many count at a time."""

    count: Tensor
    mean: Tensor
    variance: Tensor

    def __init__(self, shape: tuple[int, ...], memory: float | None = None) -> None:
        super().__init__()
        self._retained = 1.0 if memory is None else 1 - 1 / memory
        self.register_buffer("count", torch.zeros((), dtype=torch.float64))
        self.register_buffer("mean", torch.zeros(shape, dtype=torch.float64))
        self.register_buffer("variance", torch.ones(shape, dtype=torch.float64))

    def update(self, batch: Tensor) -> None:
        batch = batch.double()
        mean = batch.mean(0)
        variance = (batch - mean).square_().mean(0)
        share = len(batch) / self.count.mul_(self._retained).add_(len(batch))
        shift = mean - self.mean
        self.variance.mul_(1 - share).add_(share * (variance + (1 - share) * shift.square()))
        self.mean.add_(share * shift)
