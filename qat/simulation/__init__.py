"""Runs a model as its plan says: in training, in calibration, and as deployed."""
