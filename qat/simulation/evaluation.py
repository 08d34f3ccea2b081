"""Eval mode: the model as deployed."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from qat.intercept import ops
from qat.quantizers.ranges import Quantizer
from qat.quantizers.weights import WeightQuantizer
from qat.simulation.deployed import DeployedLayer, require_range
from qat.simulation.executor import Executor, apply_own_grid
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

    def activation(self, quantizer: Quantizer, x: Tensor) -> Tensor:
        if not x.numel():
            return x
        if quantizer.table is None:
            return apply_own_grid(quantizer, x)
        require_range(self.simulation, quantizer)
        return quantizer.format.quantize_dequantize(x, *quantizer.parameters())

    def weight(self, site: Site, quantizer: WeightQuantizer, weight: Tensor, bias: Tensor | None) -> Tensor:
        require_range(self.simulation, quantizer)
        return DeployedLayer(site, bias, quantizer).values(weight)

    def bias(self, site: Site, bias: Tensor) -> Tensor:
        return DeployedLayer(site, bias).rounded_bias()

    def compute(self, site: Site, op: ops.Op, function: Callable[..., Any], args: ops.Args, kwargs: ops.Kwargs) -> Any:
        layer = site.folded_into
        if layer is None or layer.input_grid is None or "bias" not in op.names:
            return function(*args, **kwargs)
        named = {**dict(zip(op.names, args, strict=False)), **kwargs}
        named["bias"] = self.shift(layer, named.get("bias"), named["running_mean"].dtype)
        return function(**named)

    def shift(self, layer: Site, own: Tensor | None, dtype: torch.dtype) -> Tensor:
        """The bias with which the norm folded into `layer` gives that layer's rounded one."""
        deployed = DeployedLayer.of(layer)
        assert deployed.quantizer.norm is not None
        correction = deployed.rounded_bias() - deployed.quantizer.norm.fold_bias(deployed.own_bias)
        return correction.to(dtype) if own is None else own + correction.to(own.dtype)
