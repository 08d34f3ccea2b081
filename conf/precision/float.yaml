# No quantization: the control for any experiment.
name: float
enabled: false
