"""Files that hold an ONNX graph."""
