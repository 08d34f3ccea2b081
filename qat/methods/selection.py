"""From the switches of a config to the methods that it asks for."""

from __future__ import annotations

from qat.methods import rounding
from qat.methods.bias_correction import BiasCorrection
from qat.methods.clipping import Clipping
from qat.methods.distillation import Distillation
from qat.methods.equalization import Equalization
from qat.methods.following import WeightFollowing
from qat.methods.history import RangeHistory
from qat.methods.noise import QuantizationNoise
from qat.methods.oscillation import Oscillation
from qat.methods.transforms.calibration import Reminder
from qat.simulation.core import Method, Simulation


def chosen_methods(simulation: Simulation) -> dict[str, Method]:
    """In the order in which they act."""
    switches = simulation.config.methods
    methods: dict[str, Method] = {}
    if not simulation.quantizers:
        return methods
    for table in simulation.quantizers.tables:
        if table.learner is not None:
            table.learner.decay_steps = switches.range_lr_decay
    if switches.equalize:
        methods["equalization"] = Equalization()
    if switches.smooth or switches.rotate:
        methods["transforms"] = Reminder()
    if switches.clip:
        methods["clipping"] = Clipping()
    if switches.distill:
        # Calibration can extend the plan long after the teacher's weights were the model's.
        earlier = [method for method in getattr(simulation, "methods", ()) if isinstance(method, Distillation)]
        methods["distillation"] = earlier[0] if earlier else Distillation(simulation)
    if rounding.is_wanted(simulation):
        methods["compensation"] = rounding.Rounding(simulation)
    if switches.correct_bias:
        methods["bias_correction"] = BiasCorrection(simulation)
    if switches.quantized_share < 1:
        methods["noise"] = QuantizationNoise(switches.quantized_share)
    if any(table.holds_weights and table.learner is not None for table in simulation.quantizers.tables):
        methods["following"] = WeightFollowing(simulation)
    if switches.oscillation != "none" and simulation.quantizers.weights:
        methods["oscillation"] = Oscillation(simulation)
    if simulation.quantizers.tables:
        methods["history"] = RangeHistory(simulation)
    return methods
