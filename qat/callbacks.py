"""The Lightning callback, under its public name."""

from qat.integrations.lightning.callback import QuantizationAwareTraining

__all__ = ["QuantizationAwareTraining"]
