"""Low-rank adapters (LoRA) that are merged into a layer's weight before the layer, and so its quantizer, sees it."""

from collections.abc import Sequence

import torch
from pydantic import PositiveFloat
from torch import Tensor, nn
from torch.nn.utils import parametrize

from qat.config.rules import covers
from qat.errors import ConfigError, QatError
from qat.intercept.scopes import scope_of
from qat.tasks.checks import require, require_whole


class LowRankUpdate(nn.Module):
    """Adds `scale` · up · down to a weight. `up` starts at zero, so the model starts unchanged."""

    def __init__(self, weight: Tensor, rank: int, scale: float, transposed: bool) -> None:
        super().__init__()
        outputs, inputs = weight.shape[::-1] if transposed else weight.shape
        self.scale, self.transposed = scale, transposed
        # In float32 also beside half-precision weights, where an optimizer's small steps would be rounded away.
        self.down = nn.Parameter(torch.empty(rank, inputs, device=weight.device).uniform_(-1, 1) * inputs**-0.5)
        self.up = nn.Parameter(torch.zeros(outputs, rank, device=weight.device))

    def forward(self, weight: Tensor) -> Tensor:
        update = self.down.T @ self.up.T if self.transposed else self.up @ self.down
        return weight.add(update, alpha=self.scale).to(weight.dtype)


def add_lora(model: nn.Module, rank: int, *, alpha: float | None = None, layers: Sequence[str] | str = ()) -> None:
    """Freeze a model, and give its linear layers adapters. Call it before `qat.prepare`.

    Args:
        alpha: The update is scaled by alpha / rank. By default, twice the rank.
        layers: Module patterns, as in a precision's rules. By default, all linear layers but the output head.
    """
    require_whole("The LoRA rank", rank, 1)
    require("The LoRA alpha", alpha, PositiveFloat | None, "a number above 0")
    if scope_of(model) is not None:
        raise QatError("This model is already prepared, and its plan knows no adapters. Add them before qat.prepare.")
    if any(isinstance(module, LowRankUpdate) for module in model.modules()):
        raise QatError("This model already has LoRA adapters.")
    chosen = _choose(model, [layers] if isinstance(layers, str) else layers)
    model.requires_grad_(False)
    for layer in chosen:
        scale = 2.0 if alpha is None else alpha / rank
        update = LowRankUpdate(layer.weight, rank, scale, transposed=_is_transposed_linear(layer))  # type: ignore[arg-type]
        parametrize.register_parametrization(layer, "weight", update)


def _is_transposed_linear(module: nn.Module) -> bool:
    """GPT-2's linear layer, which stores its weight as [inputs, outputs]. By name, so transformers stays optional."""
    return any(cls.__name__ == "Conv1D" for cls in type(module).__mro__)


def _choose(model: nn.Module, patterns: Sequence[str]) -> list[nn.Module]:
    head = getattr(model, "get_output_embeddings", lambda: None)()
    linear = {
        path: module
        for path, module in model.named_modules()
        if isinstance(module, nn.Linear) or _is_transposed_linear(module)
    }
    if not linear:
        raise ConfigError(f"LoRA adapts linear layers, and this {type(model).__name__} has none.")
    for pattern in patterns:
        if not any(covers([pattern], path) for path in linear):
            raise ConfigError(
                f"The LoRA pattern {pattern!r} matches no linear layer. Their paths look like "
                f"{next(iter(linear))!r}, and '*' stands for any part of one."
            )
    return [module for path, module in linear.items() if (covers(patterns, path) if patterns else module is not head)]
