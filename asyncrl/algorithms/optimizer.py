"""Adam with gradient clipping, in a handful of calls however many layers there are."""

from collections.abc import Iterable

import torch
from torch import Tensor, nn
from torch.optim.adam import adam


class Optimizer:
    """Makes the parameters views of one flat vector, and their gradients views of another.

    A step never waits for the device, so it can be captured in a CUDA graph. A step whose gradient is
    not finite is skipped, on the device. torch's functional Adam is used because the class takes a
    second to import its compiler.
    """

    def __init__(self, parameters: Iterable[nn.Parameter], max_grad_norm: float) -> None:
        parameters = list(parameters)
        self._max_grad_norm = max_grad_norm
        self._weights = torch.cat([parameter.detach().flatten() for parameter in parameters])
        self._gradient, self._momentum, self._variance = (torch.zeros_like(self._weights) for _ in range(3))
        self.learning_rate = self._weights.new_zeros(())
        """Change it in place, with `fill_`."""
        self.steps = self._weights.new_zeros(())
        """The steps taken, skipped ones not counted."""
        sizes = [parameter.numel() for parameter in parameters]
        for parameter, weights, gradient in zip(
            parameters,
            self._weights.split_with_sizes(sizes),
            self._gradient.split_with_sizes(sizes),
            strict=True,
        ):
            parameter.data, parameter.grad = weights.view_as(parameter), gradient.view_as(parameter)

    def state(self) -> dict[str, Tensor]:
        """The live tensors, to copy from or into."""
        return {"momentum": self._momentum, "variance": self._variance, "steps": self.steps}

    def minimize(self, loss: Tensor) -> Tensor:
        """Take one step. Return the gradient's length before clipping: not finite if it was skipped."""
        self._gradient.zero_()
        loss.backward()  # type: ignore[no-untyped-call]
        norm: Tensor = torch.linalg.vector_norm(self._gradient)
        scale = (norm / self._max_grad_norm).clamp_(min=1)
        adam(
            [self._weights],
            [self._gradient],
            [self._momentum],
            [self._variance],
            [],
            [self.steps],
            fused=True,
            capturable=self._weights.is_cuda,
            grad_scale=scale,
            found_inf=(scale - scale).nan_to_num_(1),  # 0 if it is finite, else 1
            amsgrad=False,
            beta1=0.9,
            beta2=0.999,
            lr=self.learning_rate,
            weight_decay=0.0,
            eps=1e-5,
            maximize=False,
        )
        return norm
