"""The quantizers of a plan: their ranges, their weights, and how both move."""
