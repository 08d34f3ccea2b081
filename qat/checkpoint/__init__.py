"""The stored format, and reading and loading checkpoints."""

from qat.checkpoint.loading import QuantizedCheckpointMixin, load, stored_config

__all__ = ["QuantizedCheckpointMixin", "load", "stored_config"]
