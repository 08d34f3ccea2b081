"""CUDA graphs for training passes, under their public names."""

from qat.simulation.cuda_graphs import disable, enable

__all__ = ["disable", "enable"]
