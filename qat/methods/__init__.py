"""Methods that win accuracy back. Most need only their switch in `config.methods`; see `docs/accuracy.md`."""

from __future__ import annotations

from torch import nn

from qat.graph.method import METHOD_FACTORIES, Method
from qat.graph.runtime import Runtime, runtime_of
from qat.methods.batchnorm import reestimate_batchnorm
from qat.methods.bias_correction import BiasCorrection
from qat.methods.compensation import Compensation
from qat.methods.distillation import Distillation
from qat.methods.equalization import Equalization
from qat.methods.following import WeightFollowing
from qat.methods.mixed_precision import BitWidths, search_bits
from qat.methods.noise import QuantizationNoise
from qat.methods.oscillation import Oscillation

__all__ = ["BitWidths", "reestimate_batchnorm", "search_bits", "statistics"]


def statistics(model: nn.Module) -> dict[str, float]:
    """What the methods have measured, for a log. Reading it waits for the device."""
    runtime = runtime_of(model)
    trackers = [method for method in runtime.methods if isinstance(method, Oscillation)] if runtime else []
    return trackers[0].statistics() if trackers else {}


def _chosen_methods(runtime: Runtime) -> dict[str, Method]:
    """In the order in which they act."""
    switches = runtime.config.methods
    methods: dict[str, Method] = {}
    if not runtime.quantizers:
        return methods
    for table in runtime.tables:
        if table.learner is not None:
            table.learner.decay_steps = switches.range_lr_decay
    if switches.equalize:
        methods["equalization"] = Equalization()
    if switches.distill:
        # Calibration can extend the plan long after the teacher's weights were the model's.
        earlier = [method for method in getattr(runtime, "methods", ()) if isinstance(method, Distillation)]
        methods["distillation"] = earlier[0] if earlier else Distillation(runtime)
    if switches.compensate:
        methods["compensation"] = Compensation(runtime)
    if switches.correct_bias:
        methods["bias_correction"] = BiasCorrection(runtime)
    if switches.quantized_share < 1:
        methods["noise"] = QuantizationNoise(switches.quantized_share)
    if any(table.holds_weights and table.learner is not None for table in runtime.tables):
        methods["following"] = WeightFollowing(runtime)
    if switches.oscillation != "none" and runtime.weights:
        methods["oscillation"] = Oscillation(runtime)
    return methods


METHOD_FACTORIES.append(_chosen_methods)
