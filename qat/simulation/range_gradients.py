"""Learned ranges are no parameters, so neither `zero_grad` nor `requires_grad_` reaches them. This passes both on."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor, nn

from qat import torch_private
from qat.intercept.recording import tensors_in
from qat.quantizers.learning import Learner


def passes_through(module: nn.Module, inputs: Any) -> bool:
    """Whether a call serves only the gradient of what comes before it, as a frozen critic's does."""
    is_frozen = not any(parameter.requires_grad for parameter in module.parameters())
    return is_frozen and any(tensor.requires_grad for tensor in tensors_in(inputs, 3))


class RangeGradients:
    def __init__(self, model: nn.Module, learners: list[Learner]) -> None:
        self.model = model
        self.learners = learners
        self.last_pass: int | None = None  # the latest backward pass since the last step

    def watch(self, result: Any) -> None:
        for tensor in tensors_in(result, 3):
            if tensor.grad_fn is not None:
                tensor.grad_fn.register_prehook(self._before_backward)

    def _before_backward(self, gradients: tuple[Tensor | None, ...]) -> None:
        """Drop what earlier passes of this step have left, if the parameters' gradients have been dropped."""
        earlier, self.last_pass = self.last_pass, torch_private.backward_pass()
        if earlier in (None, self.last_pass):
            return
        trained = [parameter for parameter in self.model.parameters() if parameter.requires_grad]
        if not trained or any(map(torch_private.is_sharded, trained)):  # FSDP keeps accumulated gradients to itself
            return
        last = next((parameter.grad for parameter in reversed(trained) if parameter.grad is not None), None)
        with torch.no_grad():
            for learner in self.learners:
                if last is None:
                    learner.gradient.zero_()
                elif not last.is_sparse:  # zero_grad(set_to_none=False), seen without waiting for the device
                    learner.gradient.masked_fill_(~last.any(), 0)
