"""A transformers model as a compressed-tensors folder, which `from_pretrained` loads."""

from __future__ import annotations

import copy
import io
import json
import re
import shutil
import tempfile
import warnings
from collections.abc import Iterator
from contextlib import redirect_stderr
from importlib import metadata
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from qat.backends import quantize
from qat.config import QuantConfig, Spec, Target
from qat.config.loading import get_target
from qat.config.schema import BLOCK_SCALES
from qat.errors import ConfigError, QatError, QatWarning
from qat.export.file_format import WeightsFormat, all_specs
from qat.export.weights import floats
from qat.export.weights.network import Network
from qat.intercept import experts
from qat.planning import joined
from qat.quantizers.ranges import Quantizer
from qat.simulation.core import Simulation
from qat.tables import some

Matrices = dict[str, dict[str, Tensor]]  # the tensors of each, by their names within its layer

MANIFEST = "qat.json"  # the precision, and the files that the export wrote
_MAX_BITS = 8
_LEAST_VERSION = (0, 20)  # of compressed-tensors: the one that vLLM 0.35 pins
_HOLDS = "compressed-tensors holds quantized weights, and quantized inputs of nn.Linear layers"
_USE_PRESET = "Use a preset such as w4g32 or a8w4g32."


class CompressedTensors(WeightsFormat):
    def check(self, config: QuantConfig) -> None:
        for part, spec in all_specs(config):
            if spec.format != "int":
                floats.file_format(spec, part)
        version = metadata.version("compressed-tensors")
        if tuple(map(int, version.split(".")[:2])) < _LEAST_VERSION:
            raise QatError(f"This export needs compressed-tensors 0.20 or newer, not {version}. Upgrade it.")
        specs = config.resolve("", "linear")
        if specs.output_activation is not None:
            raise ConfigError(f"{config.name} quantizes the outputs of ops, but {_HOLDS}. {_USE_PRESET}")
        if specs.weight is not None:
            _stored_bits(specs.weight, "weight")
        if specs.input_activation is not None:
            _input_scheme(specs.input_activation, "input_activation")
        if config.kv_cache is not None:
            _input_scheme(config.kv_cache, "kv_cache")

    def write(self, simulation: Simulation, model: nn.Module, path: Path) -> None:
        """`model` is or holds one transformers model."""
        target = path.resolve()
        _check_replaceable(target)
        network = Network(simulation, model, holds_cache=True)
        target.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=target.parent, prefix=".partial-") as scratch:
            new, old = Path(scratch, "new"), Path(scratch, "old")
            notes = [*_apart_in_servers(simulation), *_save_what_loads(network, new, simulation.config.target)]
            for shard in new.glob("*.safetensors"):  # safetensors leaves them readable by their owner alone
                shutil.copymode(new / "config.json", shard)
            notes += _copy_tokenizer(network, new)
            manifest = {"precision": simulation.config.to_dict(), "files": [*_files(new), MANIFEST]}
            (new / MANIFEST).write_text(json.dumps(manifest, indent=2), encoding="utf-8")
            _check_replaceable(target)
            try:
                if target.exists():
                    target.rename(old)  # one rename cannot replace a folder that has files
                new.rename(target)
            finally:
                if old.exists() and not target.exists():
                    old.rename(target)
        for note in notes:
            _warn(note)


class _Attempt(NamedTuple):
    packed: frozenset[str]
    is_tied: bool
    unpacks: bool  # as it loads, rather than in the first forward pass
    in_bytes: bool = False  # a byte for each code, under the name `weight`, which some families read as they load


def _save_what_loads(network: Network, folder: Path, target: Target) -> list[str]:
    """transformers cannot load some layers of some architectures in packed form, and only an attempt tells which."""
    problems: dict[frozenset[str], str] = {}
    for attempt in dict.fromkeys(_attempts(network, target)):
        notes = _save(network, folder, attempt)
        if (problem := _loading_problem(network, folder, attempt.packed)) is None:
            causes = [cause for packed, cause in problems.items() if packed != attempt.packed][:1]
            return [*(f"transformers does not load this {network.name} all packed ({c})." for c in causes), *notes]
        problems[attempt.packed] = problem
        shutil.rmtree(folder)
    raise QatError(f"from_pretrained does not load the exported {network.name}: {problem}")


def _attempts(network: Network, target: Target) -> Iterator[_Attempt]:
    """From the smallest file to the largest."""
    kinds = {name: _kind(network, name) for name in network.layers}
    heads = [network.layers[name] for name in network.tied if name in kinds]
    # A layer with a quantized input has to be packed, and its embedding then cannot be.
    is_tied = all(network.is_tied(*pair) for pair in network.tied.items()) and not any(h.site.inputs for h in heads)
    if is_tied:  # a head goes the way of its embedding
        kinds |= {name: kinds[first] for name, first in network.tied.items() if name in kinds}
    has_inputs = network.cache or any(layer.site.inputs for layer in network.layers.values())
    for each in (("linear", "experts", "embedding"), ("linear", "experts"), ("linear",), ()):
        packed = frozenset(name for name in kinds if kinds[name] in each)
        stays_tied = is_tied and (target.packs_tied or packed.isdisjoint(network.tied))
        # transformers takes embeddings, and some families, only if it unpacks as it loads. Then it rounds no input.
        if not any(kinds[name] == "embedding" for name in packed):
            yield _Attempt(packed, stays_tied, False)
        if packed and not has_inputs:
            yield _Attempt(packed, stays_tied, True)
        elif packed and all(kinds[name] == "linear" for name in packed):
            yield _Attempt(packed, stays_tied, False, in_bytes=True)


def _kind(network: Network, name: str) -> str | None:
    """Of the weights that the format can pack."""
    module, layer = network.module_of(name), network.layers[name]
    if layer.site.plan.kind == "experts":
        return "experts" if layer.quantizer.weight_plan.layout.input_axis == 2 and layer.quantizer.block else None
    if not name.endswith(".weight") or network.is_transposed(name):
        return None
    return "linear" if isinstance(module, nn.Linear) else "embedding" if isinstance(module, nn.Embedding) else None


def _save(network: Network, folder: Path, attempt: _Attempt) -> list[str]:
    """Write the weights and configs. Returns what the user should know about them."""
    blank, state = copy.deepcopy(network.blank), dict(network.state)
    if attempt.is_tied:
        for name in network.tied:
            del state[name]
    else:  # Once one of two tied weights is quantized or adapted, they are two, and the config must say so.
        for config in (blank.config, blank.config.get_text_config()):
            config.tie_word_embeddings = False
        state.update({name: state[name].clone() for name in network.tied})
    schemes, notes = _quantize_state(network, state, attempt.packed)
    if attempt.in_bytes:
        _to_bytes(state, schemes)
        notes.append(f"transformers loads a {network.name} with quantized inputs only at a byte for each weight.")
    if schemes or network.cache:
        blank.config.quantization_config = _quantization_config(schemes, blank)
    for name, quantizer in network.cache.items():
        state[name] = _input_tensors(quantizer, blank.dtype)["input_scale"]
        blank.config.quantization_config["kv_cache_scheme"] = _input_scheme(quantizer.spec, quantizer.name)
    has_blocks = any(network.layers[name].quantizer.spec.scale_dtype in BLOCK_SCALES for name in attempt.packed)
    if has_blocks and blank.dtype != torch.bfloat16:
        notes.append(
            f"from_pretrained unpacks MX and NVFP4 weights only to bfloat16, so the folder loads in that, not in "
            f"{blank.dtype}, and its logits will differ from the simulation's as those of model.bfloat16() do."
        )
        blank.to(torch.bfloat16)
    if attempt.unpacks:
        blank.config.quantization_config["dequantize"] = True
    if network.model.can_generate():
        blank.generation_config = copy.deepcopy(network.model.generation_config)
    blank.save_pretrained(folder, state_dict=state)
    return notes


def _to_bytes(state: dict[str, Tensor], schemes: dict[str, dict[str, Any]]) -> None:
    from compressed_tensors.compressors.pack_quantized.helpers import unpack_from_int32

    for path, scheme in schemes.items():
        if scheme["format"] == "pack-quantized" and scheme["weights"]["symmetric"]:
            words, shape = state.pop(f"{path}.weight_packed"), torch.Size(state.pop(f"{path}.weight_shape").tolist())
            state[f"{path}.weight"] = unpack_from_int32(words, scheme["weights"]["num_bits"], shape).contiguous()
            scheme["format"] = "int-quantized"


def _apart_in_servers(simulation: Simulation) -> list[str]:
    problem = joined.problem(simulation.flow, simulation.plan, get_target("vllm"))
    return [] if problem is None else [f"{problem} transformers loads this folder; for vLLM, train with target=vllm."]


def _copy_tokenizer(network: Network, folder: Path) -> list[str]:
    try:
        if (tokenizer := network.tokenizer()) is not None:
            tokenizer.save_pretrained(folder)
    except QatError as error:
        return [f"The folder has no tokenizer. {error}"]
    return []


def _loading_problem(network: Network, folder: Path, packed: frozenset[str]) -> str | None:
    from transformers import logging

    verbosity = logging.get_verbosity()
    logging.set_verbosity_error()
    try:
        with torch.random.fork_rng([]), redirect_stderr(io.StringIO()):  # the loader draws progress bars
            loaded, report = type(network.blank).from_pretrained(folder, output_loading_info=True)
            if any(name.endswith("weight_scale") for name in loaded.state_dict()):
                loaded.hf_quantizer.compressor.decompress_model(loaded)
            found = loaded.state_dict()
            wrong = [name for name in packed if not _is_as_trained(network, name, found[name])]
            wrong += [name for name in network.cache if name not in found]
    except (AssertionError, AttributeError, LookupError, RuntimeError, TypeError, ValueError) as error:
        return f"{type(error).__name__}: {str(error).split('. ')[0]}"
    finally:
        logging.set_verbosity(verbosity)
    if report["missing_keys"]:
        return f"{some(sorted(report['missing_keys']), 1)} would be missing"
    return f"{some(sorted(wrong), 1)} would be misread" if wrong else None


def _is_as_trained(network: Network, name: str, loaded: Tensor) -> bool:
    """But for the rounding of the scales, and of their products, to the model's dtype."""
    trained = network.layers[name].values(network.state[name]).cpu()
    is_exact = network.layers[name].quantizer.spec.scale_dtype in BLOCK_SCALES
    eps = max(torch.finfo(dtype).eps for dtype in (trained.dtype, trained.dtype if is_exact else loaded.dtype))
    return torch.allclose(loaded.to(trained), trained, rtol=4 * eps + 1e-6, atol=1e-6)


def _files(folder: Path) -> list[str]:
    return sorted(file.relative_to(folder).as_posix() for file in folder.rglob("*") if not file.is_dir())


def _check_replaceable(target: Path) -> None:
    """Only an earlier export's own files are ever replaced."""
    if not target.exists():
        return
    if not target.is_dir():
        raise QatError(f"{target} is a file, and this format is a folder. Choose another path.")
    try:
        ours = set(json.loads((target / MANIFEST).read_text(encoding="utf-8"))["files"])
    except (OSError, ValueError, KeyError, TypeError):
        ours = set()
    if foreign := [name for name in _files(target) if name not in ours]:
        raise QatError(f"{target} holds files that no export wrote ({some(foreign, 1)}). Choose a new or empty folder.")


def _quantize_state(
    network: Network, state: dict[str, Tensor], packed: frozenset[str]
) -> tuple[dict[str, dict[str, Any]], list[str]]:
    """Put the deployed weights into `state`. Returns the scheme of each packed layer, by its path, and warnings."""
    schemes, unpacked, shifted = {}, [], []
    units, notes = floats.tensor_scales(network)
    for name, layer in network.layers.items():
        path, weight, is_stored = name.rpartition(".")[0], network.state[name], state.pop(name, None) is not None
        if layer.own_bias is not None and layer.site.rounds_own_bias:
            state[f"{path}.bias"] = layer.rounded_bias()
        if name in packed:
            schemes[path], matrices = _packed(network, name, units.get(name))
            for stem, tensors in matrices.items() if is_stored else ():
                state.update({f"{stem}.{key}": tensor for key, tensor in tensors.items()})
            shifted += [path] if layer.quantizer.spec.zero_point_shift else []
        elif layer.site.inputs:
            raise QatError(
                f"{path} is a {type(network.module_of(name)).__name__} with a quantized input, which transformers "
                "cannot load from this format for this model. Use a preset that quantizes only weights, such as w4g32."
            )
        elif is_stored:
            state[name] = layer.values(weight.T).T if network.is_transposed(name) else layer.values(weight)
            unpacked.append(path)

    if unpacked:
        notes.append(
            f"The quantized weights of {some(unpacked, 1)} are stored as floats, since transformers cannot load them "
            "packed. The logits are the simulation's, but those layers take as much room as before."
        )
    if shifted:
        notes.append(
            f"compressed-tensors has no half-step shift, so the levels of {some(shifted, 1)} take one more bit each. "
            "To avoid that, train with weight.zero_point_shift=0 weight.mapping=affine."
        )
    rounded = [name for name in packed if network.layers[name].quantizer.spec.scale_dtype not in BLOCK_SCALES]
    dtypes = {network.state[name].dtype for name in rounded} | ({network.blank.dtype} if network.cache else set())
    if dtypes := dtypes - {torch.float32, torch.float64}:
        notes.append(
            f"from_pretrained rounds the scales to the model's {dtypes.pop()}, so the logits will differ slightly "
            "from the simulation's. For equal logits, export model.float()."
        )
    return schemes, notes


def _warn(message: str) -> None:
    warnings.warn(message, QatWarning, stacklevel=4)


def _stored_bits(spec: Spec, name: str) -> int:
    bits = spec.bits + bool(spec.zero_point_shift)
    if bits > _MAX_BITS:
        raise ConfigError(f"{name} needs {bits} bits, and compressed-tensors packs at most {_MAX_BITS}. {_USE_PRESET}")
    return bits


def _packed(network: Network, name: str, unit: Tensor | None) -> tuple[dict[str, Any], Matrices]:
    """A weight's scheme and, for each matrix in it, the tensors that take the place of that layer's `weight`."""
    layer, weight = network.layers[name], network.state[name]
    spec, block = layer.quantizer.spec, layer.quantizer.block
    strategy = "tensor" if block is None else "group" if block[-1] == spec.group_size else "channel"
    scheme: dict[str, Any]
    if spec.format == "int":
        arguments, matrices = _packed_integers(network, name, strategy)
        scheme = {"weights": arguments, "format": "pack-quantized"}
    else:
        _, elements, (scale, _) = layer.elements(weight)
        parts, scales = (_matrices(network, name, tensor) for tensor in (elements, scale))
        matrices = {key: floats.tensors(spec, part, scales[key], unit, weight.dtype) for key, part in parts.items()}
        arguments = floats.arguments(spec, strategy, name) | {"dynamic": False}
        scheme = {"weights": arguments, "format": floats.file_format(spec, name)}
    inputs = {}
    for _, input_quantizer in layer.site.inputs:
        scheme["input_activations"] = _input_scheme(input_quantizer.spec, input_quantizer.name)
        inputs = _input_tensors(input_quantizer, weight.dtype)
    return scheme, {key.removesuffix(".weight"): tensors | inputs for key, tensors in matrices.items()}


def _packed_integers(network: Network, name: str, strategy: str) -> tuple[dict[str, Any], Matrices]:
    from compressed_tensors.compressors.pack_quantized.helpers import pack_to_int32

    layer, weight = network.layers[name], network.state[name]
    spec, block = layer.quantizer.spec, layer.quantizer.block
    bits = _stored_bits(spec, layer.quantizer.name)
    _, codes, (scale, offset) = layer.codes(weight)
    if spec.zero_point_shift:
        # The levels (k + ½) · s are the odd multiples of s / 2.
        scale, offset, half = scale / 2, torch.zeros_like(offset), 2 ** (bits - 1)
        codes = quantize(layer.values(weight.float()), scale, offset, -half, half - 1, block)
    else:
        # The format's codes are signed, so an unsigned grid moves down, and its zero point with it.
        move = 0 if spec.qmin == -spec.qmax else spec.qmin + 2 ** (bits - 1)
        codes, offset = codes - move, offset + move

    symmetric = spec.mapping != "affine" and not offset.any()
    arguments = {"num_bits": bits, "type": "int", "symmetric": symmetric, "strategy": strategy, "dynamic": False}
    matrices = {}
    all_codes, scales, offsets = (_matrices(network, name, tensor) for tensor in (codes, scale, offset))
    for key, codes in all_codes.items():
        tensors = matrices[key] = {
            "weight_packed": pack_to_int32(codes.to(torch.int8), bits).cpu(),
            "weight_scale": torch.atleast_1d(scales[key]).to("cpu", weight.dtype, copy=True),
            "weight_shape": torch.tensor(codes.shape),
        }
        if not symmetric:
            zero_point = torch.atleast_1d(-offsets[key]).to("cpu", torch.int8)
            tensors["weight_zero_point"] = (
                zero_point if block is None else pack_to_int32(zero_point, bits, packed_dim=0)
            )
    return {**arguments, "group_size": spec.group_size if strategy == "group" else None}, matrices


def _matrices(network: Network, name: str, tensor: Tensor) -> dict[str, Tensor]:
    """A stack of experts is stored as linear layers, under the names from which transformers stacks it again."""
    from transformers.core_model_loading import revert_weight_conversion

    return revert_weight_conversion(network.blank, {name: tensor}) if tensor.ndim == 3 else {name: tensor}


def _input_scheme(spec: Spec, name: str) -> dict[str, Any]:
    if spec.format != "int":
        return floats.arguments(spec, spec.granularity, name)
    half = 2 ** (_stored_bits(spec, name) - 1)
    own_mapping = spec.dynamic and spec.mapping == "symmetric_no_clip"
    if (spec.qmin, spec.qmax) != (-half, half - 1) or spec.zero_point_shift or own_mapping:
        raise ConfigError(
            f"{name}: compressed-tensors quantizes inputs to the whole signed range [{-half}, {half - 1}], with "
            f"mapping symmetric or affine and no shift. {_USE_PRESET}"
        )
    symmetric = spec.mapping != "affine"
    return {
        "num_bits": spec.bits,
        "type": "int",
        "symmetric": symmetric,
        "strategy": spec.granularity,
        "dynamic": spec.dynamic,
    }


def _input_tensors(quantizer: Quantizer, dtype: torch.dtype) -> dict[str, Tensor]:
    if quantizer.table is None:
        return {}
    scale, offset = quantizer.parameters()
    if quantizer.spec.is_two_level:
        return {"input_global_scale": 1 / scale.reshape(1).cpu()}
    tensors = {"input_scale": scale.reshape(1).to("cpu", dtype, copy=True)}
    if quantizer.spec.mapping == "affine":
        tensors["input_zero_point"] = (-offset).reshape(1).to("cpu", torch.int8)
    return tensors


def _quantization_config(schemes: dict[str, dict[str, Any]], blank: nn.Module) -> dict[str, Any]:
    groups: dict[str, dict[str, Any]] = {}
    for path, scheme in schemes.items():
        group = groups.setdefault(json.dumps(scheme), {**scheme, "targets": []})
        is_stack = bool(experts.stacks(blank.get_submodule(path)))
        # The block around the experts has another name in some families' files.
        group["targets"].append(rf"re:{re.escape(path.rsplit('.', 2)[0])}\.\w+\.experts\.\d+\." if is_stack else path)
    routers = experts.routers(blank)  # transformers' are no nn.Linear, but a server's are
    linear = [path for path, module in blank.named_modules() if isinstance(module, nn.Linear) or module in routers]
    tables = {path for path, module in blank.named_modules() if isinstance(module, nn.Embedding)}
    for group in groups.values():
        if tables and tables <= set(group["targets"]):  # vLLM knows some embeddings by their class alone
            group["targets"].append("Embedding")
    if len(groups) == 1 and tables.isdisjoint(schemes):
        next(iter(groups.values()))["targets"] = ["Linear"]  # the usual form, which does not depend on layers' names
    formats = {scheme["format"] for scheme in schemes.values()} or {"dense"}
    return {
        "quant_method": "compressed-tensors",
        "format": formats.pop() if len(formats) == 1 else "mixed-precision",
        "quantization_status": "compressed",
        "config_groups": {f"group_{number}": group for number, group in enumerate(groups.values())},
        "ignore": [path for path in linear if path not in schemes],
    }
