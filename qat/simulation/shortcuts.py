"""Runs PyTorch's own leaf modules without the function mode, whose dispatch costs the host more than their launches.

Each of these modules is one known op, so its site can be looked up directly. Anything unusual takes the usual way.
"""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from qat import torch_private
from qat.backends.operands import RELU, RELU6
from qat.intercept import expressions
from qat.intercept.scopes import Scope
from qat.simulation.fast import FastTraining
from qat.simulation.fast_evaluation import FastEvaluation
from qat.simulation.fused_activations import FusedActivations
from qat.simulation.sites import Site


def _layer(call: FusedActivations, site: Site, module: Any, x: Tensor) -> Tensor | None:
    own = torch_private.own_parameters(module)
    weight, bias = own.get("weight"), own.get("bias", ...)  # pruning takes them out of there
    is_conv = type(module) is nn.Conv2d
    if type(weight) is not nn.Parameter or not (bias is None or type(bias) is nn.Parameter):
        return None
    if is_conv and module.padding_mode != "zeros":
        return None
    operands: list[Any] = [x, weight] if bias is None else [x, weight, bias]
    call.quantize_operands(site, operands)
    if is_conv:
        bias = None if bias is None else operands[2]
        y = F.conv2d(operands[0], operands[1], bias, module.stride, module.padding, module.dilation, module.groups)
    else:
        y = F.linear(*operands)
    return _output(call, site, y)


def _output(call: FusedActivations, site: Site, y: Tensor) -> Tensor:
    """Nothing else has `y`, so where no gradient is taken, it is quantized where it is."""
    if site.output is None:
        return y
    result = None if torch.is_grad_enabled() else call.fused_activation(site.output, y, None, True)
    return call.activation(site.output, y) if result is None else result


def _deployed_norm(call: FastEvaluation, site: Site, module: Any, x: Tensor) -> Tensor | None:
    if site.folded_into is None:
        return _unary(call, site, module, x)
    if module.training or x.ndim != 4 or site.inputs or site.weights or call.disabled:
        return None
    own = [torch_private.own_tensor(module, name) for name in ("running_mean", "running_var", "weight", "bias")]
    kept = None if any(tensor is None for tensor in own) else call.norm(site, own)
    if kept is None:
        return None
    mean, variance, weight, bias = kept
    return _output(call, site, F.batch_norm(x, mean, variance, weight, bias, eps=module.eps))


def _unary(call: FusedActivations, site: Site, module: Any, x: Tensor) -> Tensor | None:
    if site.inputs or site.weights:
        return None
    y = type(module).forward(module, x)
    return y if site.output is None else call.activation(site.output, y)


def _clip(call: FusedActivations, site: Site, module: Any, x: Tensor) -> Tensor | None:
    if site.inputs or site.output is None:
        return None
    if type(module) is nn.ReLU:
        return call.fused_activation(site.output, x, RELU, module.inplace)
    is_stock = (module.min_val, module.max_val) == RELU6
    return call.fused_activation(site.output, x, RELU6, module.inplace) if is_stock else None


def _run(
    forward: Callable[..., Any],
    kind: str | None,
    run_site: Callable[..., Tensor | None],
    call: FusedActivations,
    scope: Scope,
    args: tuple[Any, ...],
    kwargs: dict[str, Any],
) -> Tensor | None:
    module, parent = scope.module, call.scope
    if kwargs or len(args) != 1 or type(args[0]) is not Tensor or torch_private.mode_count() != (not call.rests):
        return None
    if call.owner is not scope.owner or parent is None or parent.is_loss or call.label:
        return None
    if scope.replaced is not None or type(module).forward is not forward:
        return None
    table = call.simulation.sites
    with torch_private.without_modes():
        if kind is None or (scope.path, kind) in call.passive:
            return forward(module, args[0])
        key = scope.path, kind, ""
        if not torch_private.own_parameters(module):
            here = expressions.running(2)
            key = scope.path, kind, here.expression if table.flow.numbered else here.text
        sites, occurrence = table.by_key.get(key), call.counts.get(key, 0)
        site = (sites[occurrence] if occurrence < len(sites) else sites[-1]) if sites else None
        if site is None or not args[0].is_floating_point():
            return None
        result = run_site(call, site, module, args[0])
    if result is not None:
        call.counts[key] = occurrence + 1
    return result


_STOCK: dict[type[nn.Module], tuple[str | None, Callable[..., Tensor | None]]] = {
    nn.Conv2d: ("conv", _layer),
    nn.Linear: ("linear", _layer),
    nn.BatchNorm2d: ("batch_norm", _unary),
    nn.LayerNorm: ("layer_norm", _unary),
    nn.GELU: ("gelu", _unary),
    nn.ReLU: ("relu", _clip),
    nn.ReLU6: ("hardtanh", _clip),
    nn.Dropout: (None, _unary),
}


class DirectTraining(FastTraining):
    shortcuts = {stock: partial(_run, stock.forward, *how) for stock, how in _STOCK.items()}  # noqa: RUF012


class DirectEvaluation(FastEvaluation):
    shortcuts = DirectTraining.shortcuts | {
        nn.BatchNorm2d: partial(_run, nn.BatchNorm2d.forward, "batch_norm", _deployed_norm)
    }
