"""Runs stock leaf modules without the function mode, whose dispatch costs the host more than their launches.

Each of these modules is one known op, so its site can be looked up directly. Anything unusual takes the usual way.
"""

from __future__ import annotations

import sys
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


def _operands(call: FusedActivations, site: Site, module: Any, x: Tensor, slot: int = 0) -> list[Any] | None:
    """The input, the weight and the bias. With the input in the second `slot`, as in `addmm`, the bias comes first."""
    own = torch_private.own_parameters(module)
    weight, bias = own.get("weight"), own.get("bias", ...)  # pruning takes them out of there
    if type(weight) is not nn.Parameter or not (bias is None or type(bias) is nn.Parameter):
        return None
    operands: list[Any] = [bias, x, weight] if slot else [x, weight, bias]
    call.quantize_operands(site, operands)
    return operands


def _deployed_operands(call: FastEvaluation, site: Site, module: Any, x: Tensor, slot: int = 0) -> list[Any] | None:
    if torch.is_grad_enabled() or len(site.weights) != 1 or len(site.inputs) > 1:
        return _operands(call, site, module, x, slot)
    key = site, torch.is_autocast_enabled("cuda") and torch.get_autocast_dtype("cuda")
    made = call.ready_made.get(key)
    if made is not None and made.watch.sees_no_change():
        kept = list(made.results)
        kept.insert(slot, call.operand(site, site.inputs[0][1], x) if site.inputs else x)
        return kept
    operands = _operands(call, site, module, x, slot)
    if operands is not None and all(each == slot for each, _ in site.inputs):
        call.remember(key, site, module, operands[:slot] + operands[slot + 1 :])
    return operands


def _linear(operands: Callable[..., Any], call: FusedActivations, site: Site, module: Any, x: Tensor) -> Tensor | None:
    found = operands(call, site, module, x)
    return None if found is None else _output(call, site, F.linear(*found))


def _conv1d(operands: Callable[..., Any], call: FusedActivations, site: Site, module: Any, x: Tensor) -> Tensor | None:
    """transformers' linear layer with a transposed weight."""
    *leading, width = x.shape
    found = operands(call, site, module, x.view(-1, width), 1)
    return None if found is None else _output(call, site, torch.addmm(*found)).view(*leading, module.nf)


def _conv(operands: Callable[..., Any], call: FusedActivations, site: Site, module: Any, x: Tensor) -> Tensor | None:
    if module.padding_mode != "zeros" or (found := operands(call, site, module, x)) is None:
        return None
    x, weight, bias = found
    return _output(call, site, F.conv2d(x, weight, bias, module.stride, module.padding, module.dilation, module.groups))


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
    made = None if torch.is_grad_enabled() else call.ready_made.get(site)
    if made is not None and made.watch.sees_no_change():
        mean, variance, weight, bias = made.results
    else:
        own = [torch_private.own_tensor(module, name) for name in ("running_mean", "running_var", "weight", "bias")]
        kept = None if any(tensor is None for tensor in own) else call.norm(site, own)
        if kept is None:
            return None
        call.remember(site, site, module, kept)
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
    if kind is None and not (module.training and module.p):
        return args[0]
    table = call.simulation.sites
    with torch_private.without_modes():
        if kind is None or (scope.path, kind) in call.passive:
            return forward(module, args[0])
        if torch_private.own_parameters(module):
            key = table.sole_keys.get((scope.path, kind)) or (scope.path, kind, "")
        else:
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
    nn.Conv2d: ("conv", partial(_conv, _operands)),
    nn.Linear: ("linear", partial(_linear, _operands)),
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
        nn.BatchNorm2d: partial(_run, nn.BatchNorm2d.forward, "batch_norm", _deployed_norm),
        nn.Conv2d: partial(_run, nn.Conv2d.forward, "conv", partial(_conv, _deployed_operands)),
        nn.Linear: partial(_run, nn.Linear.forward, "linear", partial(_linear, _deployed_operands)),
    }


def add_those_of_transformers() -> None:
    """If somebody has imported it."""
    layer = getattr(sys.modules.get("transformers.pytorch_utils"), "Conv1D", None)
    if layer is not None and layer not in DirectTraining.shortcuts:
        for executor, operands in ((DirectTraining, _operands), (DirectEvaluation, _deployed_operands)):
            executor.shortcuts[layer] = partial(_run, layer.forward, "linear", partial(_conv1d, operands))
