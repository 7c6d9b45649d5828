"""Adam with gradient clipping, in a handful of calls however many layers there are."""

from collections.abc import Iterable

import torch
from torch import Tensor, nn

_ONE = torch.tensor(1.0)
_MOST_STEPS_COUNTED = 1e6


class Optimizer:
    """Makes the parameters views of one flat vector, and their gradients views of another.

    A step never waits for the device, so it can be captured in a CUDA graph. A step whose gradient is
    not finite is skipped, on the device. torch's Adam kernel is called directly: its class takes a second
    to import a compiler, and its wrappers cost as much as a small net's whole step.
    """

    def __init__(
        self, parameters: Iterable[nn.Parameter], max_grad_norm: float, learning_rate: Tensor | None = None
    ) -> None:
        """Pass another optimizer's `learning_rate` to share it."""
        self._parameters, self._max_grad_norm = list(parameters), max_grad_norm
        self.weights = flatten(self._parameters)
        self._gradient, self._momentum, self._variance = (torch.zeros_like(self.weights) for _ in range(3))
        self.learning_rate = self.weights.new_zeros(()) if learning_rate is None else learning_rate
        """Change it in place, with `fill_`."""
        self._counts = self.weights.new_zeros(2)
        self.steps, self._attempts = self._counts
        """`steps` is for Adam's bias correction, and leaves out the skipped ones."""
        self._steps_before = 0.0
        for parameter, gradient in zip(
            self._parameters, _pieces(self._gradient, self._parameters), strict=True
        ):
            parameter.grad = gradient

    def state(self) -> dict[str, Tensor]:
        """The live tensors, to copy from or into."""
        return {"momentum": self._momentum, "variance": self._variance, "steps": self.steps}

    def begin_batch(self) -> None:
        # The correction has long been 1 by then, and a float32 would stop counting.
        self._steps_before = self.steps.clamp_(max=_MOST_STEPS_COUNTED).item()
        self._attempts.zero_()

    @property
    def all_skipped(self) -> bool:
        """Since `begin_batch`. Both wait for the device."""
        return bool(self._attempts) and self.steps.item() == self._steps_before

    def minimize(self, loss: Tensor) -> Tensor:
        """Take one step. Return the gradient's length before clipping: not finite if it was skipped."""
        self._gradient.zero_()
        loss.backward()  # type: ignore[no-untyped-call]
        norm: Tensor = torch.linalg.vector_norm(self._gradient)
        scale = (norm / self._max_grad_norm).clamp_(min=1)
        skipped = (scale - scale).nan_to_num_(1)  # 0 if it is finite, else 1
        self._counts.add_(_ONE)
        torch._fused_adam_(
            [self.weights],
            [self._gradient],
            [self._momentum],
            [self._variance],
            [],
            [self.steps],
            lr=self.learning_rate,
            beta1=0.9,
            beta2=0.999,
            weight_decay=0.0,
            eps=1e-5,
            amsgrad=False,
            maximize=False,
            grad_scale=scale,
            found_inf=skipped,
        )
        self.steps.sub_(skipped)
        return norm


def flatten(parameters: list[nn.Parameter]) -> Tensor:
    """Move the parameters into one vector, of which they become views."""
    flat = torch.cat([parameter.detach().flatten() for parameter in parameters])
    for parameter, piece in zip(parameters, _pieces(flat, parameters), strict=True):
        parameter.data = piece
    return flat


def _pieces(flat: Tensor, like: list[nn.Parameter]) -> list[Tensor]:
    pieces = flat.split_with_sizes([parameter.numel() for parameter in like])
    return [piece.view_as(parameter) for piece, parameter in zip(pieces, like, strict=True)]
