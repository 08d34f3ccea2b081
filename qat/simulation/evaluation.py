"""Eval mode: the model as deployed."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from qat import torch_private
from qat.errors import QatError
from qat.intercept import ops
from qat.quantizers.ranges import Parameters, Quantizer
from qat.quantizers.weights import WeightQuantizer, round_bias, unscale
from qat.simulation.executor import Executor, apply_grid, apply_own_grid
from qat.simulation.sites import Site


class Evaluation(Executor):
    """Computes what the deployed model does, and changes nothing.

    A layer with a folded BatchNorm runs on its folded codes divided by the norm's gain, and the norm then runs with
    the rounded bias. The result is the folded layer's, and each module still returns what its name says.
    """

    def leave(self, module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any], result: Any) -> Any:
        if self.scope is not None and not torch.compiler.is_compiling():
            self.simulation.sites.check_path(self.scope.path, self.counts)
        return result

    def require(self, quantizer: Quantizer) -> None:
        if not quantizer.ready:
            torch_private.leave_graph("qat has no range for a site; call qat.calibrate first")
            self.simulation.quantizers.read_known()
            if not quantizer.ready:
                raise QatError(
                    f"{quantizer.name} has no range yet, and eval mode never takes one from its input. Call "
                    "qat.calibrate(model, batches) with data that reaches it, or train with qat.step(model)."
                )

    def activation(self, quantizer: Quantizer, x: Tensor) -> Tensor:
        if not x.numel():
            return x
        if quantizer.table is None:
            return apply_own_grid(quantizer, x)
        self.require(quantizer)
        return apply_grid(quantizer, x, quantizer.parameters(), None)

    def weight(self, site: Site, quantizer: WeightQuantizer, weight: Tensor, bias: Tensor | None) -> Tensor:
        self.require(quantizer)
        folded, scale, offset = quantizer.deployed(weight, bias)
        quantized = apply_grid(quantizer, folded, Parameters(scale, offset), quantizer.block)
        if quantizer.norm is not None:
            gain = quantizer.norm.gain().view(quantizer.channels)
            quantized = unscale(quantized, gain, weight.reshape(quantizer.view)).to(weight.dtype)
        return quantized if quantizer.view == quantizer.shape else quantized.reshape(quantizer.shape)

    def bias(self, site: Site, bias: Tensor) -> Tensor:
        deployed = site.weights[0][1].deployed_bias(bias)
        assert deployed is not None
        return round_bias(deployed, site.deployed_bias_scale(bias))

    def compute(self, site: Site, op: ops.Op, function: Callable[..., Any], args: ops.Args, kwargs: ops.Kwargs) -> Any:
        layer = site.folded_into
        if layer is None or layer.input_grid is None or "bias" not in op.names:
            return function(*args, **kwargs)
        own = None if layer.bias is None else layer.bias.whole()
        weight = layer.weights[0][1]
        deployed = weight.deployed_bias(own)
        assert deployed is not None and weight.norm is not None
        correction = round_bias(deployed, layer.deployed_bias_scale(own)) - weight.norm.fold_bias(own)
        named = {**dict(zip(op.names, args, strict=False)), **kwargs}
        shift = named.get("bias")
        named["bias"] = (
            correction.to(named["running_mean"].dtype) if shift is None else shift + correction.to(shift.dtype)
        )
        return function(**named)
