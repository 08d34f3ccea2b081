"""Puts a model's settings, vocabulary and tensors into one file."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator
from contextlib import closing
from pathlib import Path

import gguf
import torch
from gguf import GGMLQuantizationType
from torch import Tensor, nn

from qat.config import QuantConfig
from qat.config.values import as_list
from qat.errors import ConfigError, QatError
from qat.export.file_format import WeightsFormat, all_specs
from qat.export.weights.gguf import blocks, families
from qat.export.weights.gguf.vocabulary import add_vocabulary
from qat.export.weights.network import Network, find_network
from qat.files import atomic_path
from qat.simulation.core import Simulation

_EMBEDDING, _HEAD = "model.embed_tokens.weight", "lm_head.weight"
_FILE_TYPES = {"F32": "ALL_F32", "Q4_K": "MOSTLY_Q4_K_S"}
_HALVES = {torch.float16: GGMLQuantizationType.F16, torch.bfloat16: GGMLQuantizationType.BF16}


class Gguf(WeightsFormat):
    def check(self, config: QuantConfig) -> None:
        for part, spec in all_specs(config):
            if part != "weight":
                raise ConfigError(
                    f"{config.name} quantizes activations, and GGUF holds only weights. "
                    "Train w4g32 with target=llama_cpp."
                )
            if spec == config.weight:  # Each layer's own is checked when it is written.
                blocks.block_type(spec, config.name)

    def write(self, simulation: Simulation, model: nn.Module, path: Path) -> None:
        """`model` is or holds one transformers model."""
        if path.is_dir():
            raise QatError(f"{path} is a folder. Give the path of a file.")
        family = families.family_of(find_network(model))
        network = Network(simulation, model)
        config, tokenizer = network.model.config, network.tokenizer()
        if tokenizer is None:
            raise QatError(
                f"A GGUF file holds its tokenizer, and none is found for this {network.name}. "
                "Save it with tokenizer.save_pretrained(folder), and set model.name_or_path = folder."
            )
        writer = gguf.GGUFWriter(None, gguf.MODEL_ARCH_NAMES[family.architecture])
        writer.add_name(Path(config.name_or_path).name or network.name)
        families.add_settings(writer, family, config)
        add_vocabulary(writer, tokenizer, config.vocab_size, as_list(network.model.generation_config.eos_token_id))

        names = gguf.get_tensor_name_map(family.architecture, config.num_hidden_layers)
        counts: Counter[str] = Counter()
        for name, rows, kind in _tensors(network, family):
            stored_name = names.get_name(name, try_suffixes=(".weight", ".bias"))
            if stored_name is None:
                raise QatError(f"llama.cpp has no place for {name} in a model of the family '{config.model_type}'.")
            rows = families.stored_rows(family, config, name, rows)
            writer.add_tensor(stored_name, rows.contiguous().numpy(), raw_dtype=kind)
            counts[kind.name] += network.state[name].ndim - 1
        ((usual, _),) = counts.most_common(1)
        writer.add_file_type(gguf.LlamaFileType[_FILE_TYPES.get(usual, f"MOSTLY_{usual}")])
        writer.add_quantization_version(gguf.GGML_QUANT_VERSION)
        with atomic_path(path) as scratch, closing(writer):
            writer.write_header_to_file(scratch)
            writer.write_kv_data_to_file()
            writer.write_tensors_to_file()


def _tensors(network: Network, family: families.Family) -> Iterator[tuple[str, Tensor, GGMLQuantizationType]]:
    """Each tensor's name in the model, its rows as floats or as bytes, and its type."""
    is_tied = network.is_tied(_EMBEDDING, _HEAD)  # llama.cpp then computes the logits with the embedding
    if family.only_tied and not is_tied:
        raise QatError(
            f"llama.cpp ties the head of a {network.name} to its embedding, and here they differ. "
            "Give both the same rule, and neither an adapter."
        )
    for name, tensor in network.state.items():
        if name == _HEAD and is_tied:
            continue
        if (layer := network.layers.get(name)) is not None:
            kind = blocks.block_type(layer.quantizer.spec, name)
            if layer.site.inputs or layer.quantizer.block != (1, blocks.BLOCK):
                raise QatError(f"GGUF holds {name} only in groups of {blocks.BLOCK}, with float inputs. Skip it.")
            yield name, blocks.pack(layer, tensor, kind), kind
        elif tensor.ndim == 2 and tensor.dtype in _HALVES:
            yield name, tensor.cpu().contiguous().view(torch.uint8), _HALVES[tensor.dtype]
        else:
            yield name, tensor.cpu().float(), GGMLQuantizationType.F32
