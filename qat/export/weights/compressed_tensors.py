"""A transformers model as a compressed-tensors folder, which `from_pretrained` loads."""

from __future__ import annotations

import copy
import io
import json
import shutil
import tempfile
import warnings
from contextlib import redirect_stderr
from importlib import metadata
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.utils import parametrize, prune

from qat import torch_private
from qat.backends import quantize
from qat.config import QuantConfig, Spec
from qat.errors import ConfigError, QatError, QatWarning
from qat.export.file_format import WeightsFormat
from qat.intercept.recording import untouched
from qat.intercept.scopes import scope_of
from qat.quantizers.ranges import Quantizer
from qat.quantizers.weights import WeightQuantizer
from qat.simulation.core import Simulation
from qat.simulation.deployed import DeployedLayer, require_range
from qat.simulation.injection import executing
from qat.simulation.sites import Site
from qat.tables import some

MANIFEST = "qat.json"  # the precision, and the files that the export wrote
_MAX_BITS = 8
_LEAST_VERSION = (0, 21)  # of compressed-tensors, whose packing of 3 bits this was checked against
_HOLDS = "compressed-tensors holds quantized weights, and quantized inputs of nn.Linear layers"
_USE_PRESET = "Use a preset such as w4g32 or a8w4g32."


class CompressedTensors(WeightsFormat):
    def check(self, config: QuantConfig) -> None:
        super().check(config)
        version = metadata.version("compressed-tensors")
        if tuple(map(int, version.split(".")[:2])) < _LEAST_VERSION:
            raise QatError(f"This export needs compressed-tensors 0.21 or newer, not {version}. Upgrade it.")
        specs = config.resolve("", "linear")
        if specs.output_activation is not None:
            raise ConfigError(f"{config.name} quantizes the outputs of ops, but {_HOLDS}. {_USE_PRESET}")
        if specs.weight is not None:
            _stored_bits(specs.weight, "weight")
        if specs.input_activation is not None:
            _input_scheme(specs.input_activation, "input_activation")

    def write(self, simulation: Simulation, model: nn.Module, path: Path) -> None:
        """`model` is or holds one transformers model."""
        target = path.resolve()
        _check_replaceable(target)
        network = _find_network(model)
        target.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=target.parent, prefix=".partial-") as scratch:
            new, old = Path(scratch, "new"), Path(scratch, "old")
            notes = _save(simulation, network, new, packing=True)
            # transformers cannot load some architectures in packed form, and only an attempt tells which.
            if problem := _loading_problem(network, new):
                shutil.rmtree(new)
                notes = [f"transformers does not load a packed {type(network).__name__} ({problem})."]
                notes += _save(simulation, network, new, packing=False)
                if problem := _loading_problem(network, new):
                    raise QatError(f"from_pretrained does not load the exported {type(network).__name__}: {problem}")
            for shard in new.glob("*.safetensors"):  # safetensors leaves them readable by their owner alone
                shutil.copymode(new / "config.json", shard)
            _copy_tokenizer(network.name_or_path, new)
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


def _save(simulation: Simulation, network: Any, folder: Path, packing: bool) -> list[str]:
    """Write the weights and configs. Returns what the user should know about them."""
    with untouched(network, training=False), executing(simulation, lambda _: None):
        # A model without weights, built as `from_pretrained` will build it. It says which tensors the folder needs.
        with torch.device("meta"):
            blank = type(network)(copy.deepcopy(network.config)).to(network.dtype)
        state = _float_state(network, blank)
        schemes, notes = _quantize_state(simulation, network, state, packing)
    _settle_ties(blank, state)
    if schemes:
        blank.config.quantization_config = _quantization_config(schemes, blank)
    if network.can_generate():
        blank.generation_config = copy.deepcopy(network.generation_config)
    blank.save_pretrained(folder, state_dict=state)
    return notes


def _loading_problem(network: Any, folder: Path) -> str | None:
    from transformers import logging

    verbosity = logging.get_verbosity()
    logging.set_verbosity_error()
    try:
        with torch.random.fork_rng([]), redirect_stderr(io.StringIO()):  # the loader draws progress bars
            _, report = type(network).from_pretrained(folder, output_loading_info=True)
    except (AttributeError, LookupError, RuntimeError, TypeError, ValueError) as error:
        return f"{type(error).__name__}: {str(error).split('. ')[0]}"
    finally:
        logging.set_verbosity(verbosity)
    return f"{some(sorted(report['missing_keys']), 1)} would be missing" if report["missing_keys"] else None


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


def _find_network(model: nn.Module) -> Any:
    from transformers import PreTrainedModel

    def outermost(module: nn.Module) -> list[nn.Module]:
        if isinstance(module, PreTrainedModel):
            return [module]
        return [found for child in module.children() for found in outermost(child)]

    networks = list(dict.fromkeys(outermost(model)))
    if len(networks) != 1:
        raise QatError(
            f"compressed-tensors stores one transformers model, and this {type(model).__name__} holds "
            f"{len(networks)}. Pass the submodule to export, or choose another format."
        )
    return networks[0]


def _float_state(network: nn.Module, blank: nn.Module) -> dict[str, Tensor]:
    """The tensors that the layers compute with: adapters are merged and pruning masks applied."""
    modules = dict(network.named_modules(remove_duplicate=False))
    state = {}
    for name, expected in blank.state_dict().items():
        path, _, attribute = name.rpartition(".")
        module: Any = modules.get(path)
        tensor: Any = getattr(module, attribute, None)
        if hasattr(module, f"{attribute}_orig") and hasattr(module, f"{attribute}_mask"):
            tensor = getattr(module, f"{attribute}_orig") * getattr(module, f"{attribute}_mask")
        if not isinstance(module, type(blank.get_submodule(path))) or getattr(tensor, "shape", None) != expected.shape:
            raise QatError(
                f"{path} is not the layer that the model's config describes, so from_pretrained could not load it. "
                "Merge adapters from other libraries before qat.prepare, or use qat.tasks.lora.add_lora."
            )
        if torch_private.is_sharded(tensor) or tensor.is_meta:
            raise QatError(f"{name} is sharded or offloaded. Load the checkpoint in one process, and export that.")
        state[name] = tensor.detach()
    return state


def _quantize_state(
    simulation: Simulation, network: nn.Module, state: dict[str, Tensor], packing: bool
) -> tuple[dict[str, dict[str, Any]], list[str]]:
    """Put the deployed weights into `state`. Returns the scheme of each packed layer, by its path, and warnings."""
    schemes, unpacked, shifted = {}, [], []
    for name, site in _sites_by_weight(simulation, network, state).items():
        path, _, attribute = name.rpartition(".")
        module, quantizer, bias = network.get_submodule(path), site.weights[0][1], state.get(f"{path}.bias")
        layer, weight = DeployedLayer(site, bias), state.pop(name)
        if not weight.isfinite().all():
            raise QatError(f"{name} holds NaN or infinity, which no integer stands for. Export an earlier checkpoint.")
        for _, each in (*site.inputs, *site.weights):
            require_range(simulation, each)
        if bias is not None and site.rounds_own_bias:
            state[f"{path}.bias"] = layer.rounded_bias()
        transposed = _is_transposed(quantizer, module)
        # The format also has packed embeddings, but transformers fails to load them.
        if packing and isinstance(module, nn.Linear) and attribute == "weight" and not transposed:
            schemes[path], tensors = _packed(layer, weight)
            state.update({f"{path}.{key}": tensor for key, tensor in tensors.items()})
            shifted += [path] if quantizer.spec.zero_point_shift else []
        elif site.inputs:
            raise QatError(
                f"{path} is a {type(module).__name__} with a quantized input, which transformers cannot load from "
                "this format for this model. Use a preset that quantizes only weights, such as w4g32."
            )
        else:
            on_grid = layer.values(weight.T if transposed else weight)
            state[name] = on_grid.T if transposed else on_grid
            unpacked.append(path)

    notes = []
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
    if dtypes := {state[f"{path}.weight_scale"].dtype for path in schemes} - {torch.float32, torch.float64}:
        notes.append(
            f"from_pretrained rounds the scales to the model's {dtypes.pop()}, so the logits will differ slightly "
            "from the simulation's. For equal logits, export model.float()."
        )
    return schemes, notes


def _warn(message: str) -> None:
    warnings.warn(message, QatWarning, stacklevel=4)


def _sites_by_weight(simulation: Simulation, network: nn.Module, state: dict[str, Tensor]) -> dict[str, Site]:
    """The network's sites that quantize anything, by the name of their weight in `state`."""
    paths = {scope.path: path for path, module in network.named_modules() if (scope := scope_of(module))}
    found: dict[str, Site] = {}
    for site in simulation.sites.all if simulation.enabled else ():
        node = simulation.flow.nodes[site.plan.node]
        if node.path not in paths or not node.in_eval or not (site.inputs or site.weights or site.output):
            continue
        if site.output or len(site.weights) != 1:
            raise QatError(f"{site.name} quantizes activations, but {_HOLDS}, whose weights are too. {_USE_PRESET}")
        quantizer = site.weights[0][1]
        # The layer's own `weight` comes first: a tied head's is planned under the embedding's name.
        name = f"{paths[node.path]}.weight"
        if name not in state and quantizer.source is not None and (owner := scope_of(quantizer.source.module)):
            name = f"{paths.get(owner.path)}.{quantizer.source.attribute}"
        first = found.setdefault(name, site)
        is_whole = name in state and _covers(quantizer, network.get_submodule(name.rpartition(".")[0]), state[name])
        if not is_whole or (first.weights, first.inputs) != (site.weights, site.inputs):
            raise QatError(
                f"{site.name} uses a part of a weight, or quantizes each of its calls apart, which "
                "compressed-tensors cannot describe. Skip that module with a rule."
            )
    return found


def _is_transposed(quantizer: WeightQuantizer, module: nn.Module) -> bool:
    """Whether a linear layer computes `x @ weight.T` itself, as Falcon's do."""
    return isinstance(module, nn.Linear) and quantizer.weight_plan.layout.output_axes == (1,)


def _covers(quantizer: WeightQuantizer, module: nn.Module, weight: Tensor) -> bool:
    """Whether the quantizer sees this very weight, and not something that the layer's forward makes of it."""
    if _is_transposed(quantizer, module):
        return weight.shape[::-1] == quantizer.shape
    is_own = quantizer.source is not None or parametrize.is_parametrized(module) or prune.is_pruned(module)
    return is_own and weight.shape == quantizer.shape and quantizer.norm is None


def _stored_bits(spec: Spec, name: str) -> int:
    bits = spec.bits + bool(spec.zero_point_shift)
    if bits > _MAX_BITS:
        raise ConfigError(f"{name} needs {bits} bits, and compressed-tensors packs at most {_MAX_BITS}. {_USE_PRESET}")
    return bits


def _packed(layer: DeployedLayer, weight: Tensor) -> tuple[dict[str, Any], dict[str, Tensor]]:
    """A layer's scheme, and the tensors in place of its `weight`."""
    from compressed_tensors.compressors.pack_quantized.helpers import pack_to_int32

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

    strategy = "tensor" if block is None else "group" if block[1] == spec.group_size else "channel"
    symmetric = spec.mapping != "affine" and not offset.any()
    arguments = {"num_bits": bits, "type": "int", "symmetric": symmetric, "strategy": strategy, "dynamic": False}
    scheme = {"weights": {**arguments, "group_size": spec.group_size if strategy == "group" else None}}
    tensors = {
        "weight_packed": pack_to_int32(codes.to(torch.int8), bits).cpu(),
        "weight_scale": torch.atleast_1d(scale).to("cpu", weight.dtype, copy=True),
        "weight_shape": torch.tensor(codes.shape),
    }
    if not symmetric:
        zero_point = torch.atleast_1d(-offset).to("cpu", torch.int8)
        tensors["weight_zero_point"] = zero_point if block is None else pack_to_int32(zero_point, bits, packed_dim=0)
    for _, input_quantizer in layer.site.inputs:
        scheme["input_activations"] = _input_scheme(input_quantizer.spec, input_quantizer.name)
        tensors.update(_input_tensors(input_quantizer, weight.dtype))
    return scheme, tensors


def _input_scheme(spec: Spec, name: str) -> dict[str, Any]:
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
    if quantizer.spec.dynamic:
        return {}
    scale, offset = quantizer.parameters()
    tensors = {"input_scale": scale.reshape(1).to("cpu", dtype, copy=True)}
    if quantizer.spec.mapping == "affine":
        tensors["input_zero_point"] = (-offset).reshape(1).to("cpu", torch.int8)
    return tensors


def _settle_ties(blank: Any, state: dict[str, Tensor]) -> None:
    """Once one of two tied weights is quantized or adapted, they are two weights, and the config must say so."""
    tied = blank.get_expanded_tied_weights_keys(all_submodels=True).items()
    if all(a in state and b in state and state[a].data_ptr() == state[b].data_ptr() for a, b in tied):
        return
    for config in (blank.config, blank.config.get_text_config()):
        config.tie_word_embeddings = False
    state.update({name: state[name].clone() for name, _ in tied if name in state})


def _quantization_config(schemes: dict[str, dict[str, Any]], blank: nn.Module) -> dict[str, Any]:
    groups: dict[str, dict[str, Any]] = {}
    for path, scheme in schemes.items():
        group = groups.setdefault(json.dumps(scheme), {**scheme, "format": "pack-quantized", "targets": []})
        group["targets"].append(path)
    linear = [path for path, module in blank.named_modules() if isinstance(module, nn.Linear)]
    if len(groups) == 1:
        next(iter(groups.values()))["targets"] = ["Linear"]  # the usual form, which does not depend on layers' names
    return {
        "quant_method": "compressed-tensors",
        "format": "pack-quantized",
        "quantization_status": "compressed",
        "config_groups": {f"group_{number}": group for number, group in enumerate(groups.values())},
        "ignore": [path for path in linear if path not in schemes],
    }


def _copy_tokenizer(source: str, folder: Path) -> None:
    """Add the tokenizer that the model came with, if it is on this machine."""
    from transformers import AutoTokenizer
    from transformers.utils import cached_file

    for name in ("tokenizer.json", "tokenizer_config.json") if source else ():
        try:
            if cached_file(source, name, local_files_only=True) is not None:
                break
        except OSError:
            continue
    else:
        return
    try:
        AutoTokenizer.from_pretrained(source, local_files_only=True, trust_remote_code=False).save_pretrained(folder)
    except (OSError, ValueError, ImportError) as error:
        _warn(f"The folder has no tokenizer, because that of {source} does not load: {error}")
