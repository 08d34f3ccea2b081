"""Files for LiteRT, formerly TensorFlow Lite."""
