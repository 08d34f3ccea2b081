"""A language model as a GGUF file, which llama.cpp runs."""

from qat.export.weights.gguf.writer import Gguf as Gguf
