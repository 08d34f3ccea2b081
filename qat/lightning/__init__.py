"""Private support for `qat.QuantizationAwareTraining`. All use of Lightning's internals is in this package."""
