"""What the outputs of SAC's critics stand for: a plain value, or a distribution over returns.

Outputs are (B, critics, atoms), and their means and losses are (B, critics). Rewards and discounts are (B,).
"""

import math

import torch
from torch import Tensor, nn

from asyncrl.episodes.chunks import Chunks
from asyncrl.episodes.episode import OPEN, End

_HEADROOM = 1.5
_MOST_EPISODES = 1 << 17
_FIXED_POINT = 2.0**40


class PlainValues:
    def means(self, outputs: Tensor) -> Tensor:
        return outputs.squeeze(-1)

    def targets(self, next_outputs: Tensor, rewards: Tensor, discounts: Tensor) -> tuple[Tensor, Tensor]:
        """What both critics should put out, going by the one that expects less; and the mean of that."""
        targets = rewards + discounts * self.means(next_outputs).amin(1)
        return targets, targets

    def losses(self, outputs: Tensor, targets: Tensor) -> Tensor:
        return (self.means(outputs) - targets[:, None]).square()


class CategoricalValues(nn.Module):
    """Logits for evenly spaced returns, trained by cross-entropy (Bellemare et al., 2017)."""

    positions: Tensor
    limit: Tensor
    """The atoms reach from minus this to this."""

    def __init__(self, atoms: int, gamma: float) -> None:
        super().__init__()
        self.register_buffer("positions", torch.linspace(-1, 1, atoms, dtype=torch.float32), persistent=False)
        self.register_buffer("limit", torch.tensor(_HEADROOM, dtype=torch.float32))
        self._gamma = gamma
        self._returns: dict[int, float] = {}
        """Of each open episode, with the earlier rewards discounted."""

    def means(self, outputs: Tensor) -> Tensor:
        return (outputs.softmax(-1) * self.positions).sum(-1) * self.limit

    def targets(self, next_outputs: Tensor, rewards: Tensor, discounts: Tensor) -> tuple[Tensor, Tensor]:
        lowest = next_outputs.take_along_dim(self.means(next_outputs).argmin(1)[:, None, None], 1)[:, 0]
        returns = rewards[:, None] / self.limit + discounts[:, None] * self.positions
        targets = project(lowest.softmax(1), returns)
        return targets, (targets * self.positions).sum(1) * self.limit

    def losses(self, outputs: Tensor, targets: Tensor) -> Tensor:
        return -(targets[:, None] * outputs.log_softmax(-1)).sum(-1)

    def cover(self, chunks: Chunks) -> None:
        """Make room for the returns of these steps, whose rewards are as they are trained on."""
        largest, rewards = 0.0, iter(chunks.rewards.tolist())
        rows = chunks.episode_ids, chunks.starts, chunks.lengths, chunks.ends
        for episode, start, length, end in zip(*(row.tolist() for row in rows), strict=True):
            total = self._returns.pop(episode, 0.0)
            for _ in range(length):
                total = self._gamma * total + next(rewards)
                largest = max(largest, abs(total))
            if end == OPEN:
                self._returns[episode] = total
            elif end == End.TRUNCATED.code:  # its values count on more such rewards
                largest = max(largest, abs(total) / (1 - self._gamma ** (start + length) or math.inf))
        while len(self._returns) > _MOST_EPISODES:  # the episodes of a runner that has died never end
            del self._returns[next(iter(self._returns))]
        self.limit.clamp_(min=_HEADROOM * largest)


def project(probabilities: Tensor, returns: Tensor) -> Tensor:
    """Share each return's probability between the two nearest of as many atoms from -1 to 1."""
    last = returns.shape[1] - 1
    places = (returns.clamp(-1, 1) + 1) * (last / 2)
    below = places.long().clamp(0, last - 1)
    upper = probabilities * (places - below)
    # Sums of integers do not depend on their order, which varies on a GPU.
    shares = (torch.cat([probabilities - upper, upper], 1) * _FIXED_POINT).long()
    sums = torch.zeros_like(below).scatter_add_(1, torch.cat([below, below + 1], 1), shares)
    return (sums.float() / _FIXED_POINT).where(upper.isfinite(), math.nan)
