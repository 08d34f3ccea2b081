"""A transformers model as its loaders will build it: its tensors, the sites that quantize them, and its tokenizer."""

from __future__ import annotations

import copy
from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch import Tensor, nn
from torch.nn.utils import parametrize, prune

from qat import torch_private
from qat.errors import QatError
from qat.intercept import adapters
from qat.intercept.recording import untouched
from qat.intercept.scopes import scope_of
from qat.planning.analysis import Analysis
from qat.planning.kv_cache import cached_operands
from qat.quantizers.ranges import Quantizer
from qat.quantizers.weights import WeightQuantizer
from qat.simulation.core import Simulation
from qat.simulation.deployed import DeployedLayer, require_range
from qat.simulation.injection import executing

USE_PRESET = "Use a preset such as w4g32."

# A trainer's tokenizer may have gained tokens or a chat template since it was loaded.
trained_tokenizers: WeakKeyDictionary[nn.Module, Any] = WeakKeyDictionary()


class Network:
    """The one transformers model in `model`, with adapters merged and pruning masks applied.

    Attributes:
        blank: A model without weights, built as `from_pretrained` will build it.
        state: The float tensors that its layers compute with, by their names in `blank`.
        layers: Of these, the quantized ones.
        cache: The quantizers of the KV cache, by the names of their scales. They need a file that `holds_cache`.
        tied: For each weight that the model's config ties to another, that other.
    """

    def __init__(self, simulation: Simulation, model: nn.Module, holds_cache: bool = False) -> None:
        self.model: Any = find_network(model)
        self.name = type(self.model).__name__
        self._modules = dict(adapters.merged_modules(self.model))
        with untouched(self.model, training=False), executing(simulation, lambda _: None):
            with torch.device("meta"):
                # FSDP gives each model a class of its own.
                kind = next(cls for cls in type(self.model).__mro__ if not cls.__name__.startswith("FSDP"))
                self.blank: Any = kind(copy.deepcopy(self.model.config)).to(self.model.dtype)
            self.state = {name: self._tensor(name, like) for name, like in self.blank.state_dict().items()}
        self.cache: dict[str, Quantizer] = {}
        self.layers = self._layers(simulation, holds_cache and simulation.config.kv_cache is not None)
        self.tied: dict[str, str] = self.blank.get_expanded_tied_weights_keys(all_submodels=True)

    def module_of(self, name: str) -> nn.Module:
        """The layer that holds the tensor `name`."""
        return adapters.computing(self._modules[name.rpartition(".")[0]])

    def is_transposed(self, name: str) -> bool:
        """Whether a linear layer computes `x @ weight.T` itself, as Falcon's do."""
        return _is_transposed(self.layers[name].quantizer, self.module_of(name))

    def is_tied(self, first: str, second: str) -> bool:
        """Whether two weights are one, also as they are quantized."""
        grids = [self.layers[name].quantizer if name in self.layers else None for name in (first, second)]
        return self.state[first].data_ptr() == self.state[second].data_ptr() and grids[0] is grids[1]

    def tokenizer(self) -> Any:
        """The one that a trainer used, or else the one that the model came with; None if this machine has neither."""
        from transformers import AutoTokenizer
        from transformers.utils import cached_file

        if self.model in trained_tokenizers:
            return trained_tokenizers[self.model]
        source = self.model.name_or_path
        for name in ("tokenizer.json", "tokenizer_config.json") if source else ():
            try:
                if cached_file(source, name, local_files_only=True) is not None:
                    break
            except OSError:
                continue
        else:
            return None
        try:
            return AutoTokenizer.from_pretrained(source, local_files_only=True, trust_remote_code=False)
        except (OSError, ValueError, ImportError) as error:
            raise QatError(f"The tokenizer of {source} does not load: {error}") from error

    def _tensor(self, name: str, like: Tensor) -> Tensor:
        path, _, attribute = name.rpartition(".")
        holder: Any = self._modules.get(path)
        module: Any = None if holder is None else adapters.computing(holder)
        tensor: Any = getattr(module, attribute, None)
        if hasattr(module, f"{attribute}_orig") and hasattr(module, f"{attribute}_mask"):
            tensor = getattr(module, f"{attribute}_orig") * getattr(module, f"{attribute}_mask")
        if not isinstance(module, type(self.blank.get_submodule(path))) or getattr(tensor, "shape", None) != like.shape:
            raise QatError(
                f"{path} is not the layer that the model's config describes, so no runtime could load it. "
                "Merge adapters other than plain LoRA before qat.prepare."
            )
        if torch_private.is_sharded(tensor) or tensor.is_meta:
            raise QatError(f"{name} is sharded or offloaded. Load the checkpoint in one process, and export that.")
        return (adapters.merged_weight(holder) if holder is not module and attribute == "weight" else tensor).detach()

    def _layers(self, simulation: Simulation, has_cache: bool) -> dict[str, DeployedLayer]:
        scopes = ((scope_of(adapters.computing(module)), path) for path, module in reversed(self._modules.items()))
        paths = {scope.path: path for scope, path in scopes if scope is not None}
        found: dict[str, DeployedLayer] = {}
        cached = cached_operands(Analysis(simulation.flow)) if has_cache else {}
        for site in simulation.sites.all if simulation.enabled else ():
            node = simulation.flow.nodes[site.plan.node]
            if node.path not in paths or not node.in_eval or not (site.inputs or site.weights or site.output):
                continue
            is_cache = site.inputs and all((site.plan.node, slot) in cached for slot, _ in site.inputs)
            if site.output or not (site.weights or is_cache):
                raise QatError(f"{site.name} quantizes activations, and the file holds only layers. {USE_PRESET}")
            for _, quantizer in (*site.inputs, *site.weights):
                require_range(simulation, quantizer)
            for slot, quantizer in site.inputs if is_cache else ():
                name = f"{paths[node.path]}.{cached[site.plan.node, slot]}_scale"
                is_usual = quantizer.spec == simulation.config.kv_cache
                if self.cache.setdefault(name, quantizer) is not quantizer or not is_usual:
                    raise QatError(
                        f"{quantizer.name} has a grid of its own, and the file holds one scheme for the KV cache, with "
                        "one pair of scales for each module. Set kv_cache=null."
                    )
            for _, weight in site.weights:
                # The layer's own `weight` comes first: a tied head's is planned under the embedding's name.
                name = f"{paths[node.path]}.weight"
                if name not in self.state and weight.source is not None and (owner := scope_of(weight.source.module)):
                    name = f"{paths.get(owner.path)}.{weight.source.attribute}"
                bias = self.state.get(f"{name.rpartition('.')[0]}.bias")
                first = found.setdefault(name, DeployedLayer(site, bias, weight))
                is_same = (first.quantizer, first.site.inputs) == (weight, site.inputs)
                if not (name in self.state and is_same and self._covers(weight, name)):
                    raise QatError(
                        f"{site.name} uses a part of a weight, or quantizes each of its calls apart, which "
                        "the file cannot describe. Skip that module with a rule."
                    )
                if not self.state[name].isfinite().all():
                    raise QatError(
                        f"{name} holds NaN or infinity, which no integer stands for. Export an earlier checkpoint."
                    )
        return found

    def _covers(self, quantizer: WeightQuantizer, name: str) -> bool:
        """Whether the quantizer sees this very weight, and not something that the layer's forward makes of it."""
        module, weight = self.module_of(name), self.state[name]
        if _is_transposed(quantizer, module):
            return weight.shape[::-1] == quantizer.shape
        is_own = quantizer.source is not None or parametrize.is_parametrized(module) or prune.is_pruned(module)
        is_stock = type(module) in (nn.Linear, nn.Embedding) or type(module).__name__ == "Conv1D"  # as under LoRA
        return (is_own or is_stock) and weight.shape == quantizer.shape and quantizer.norm is None


def _is_transposed(quantizer: WeightQuantizer, module: nn.Module) -> bool:
    return isinstance(module, nn.Linear) and quantizer.weight_plan.layout.output_axes == (1,)


def find_network(model: nn.Module) -> nn.Module:
    from transformers import PreTrainedModel

    def find(module: nn.Module) -> list[nn.Module]:
        if isinstance(module, PreTrainedModel):
            return [module]
        return [found for child in module.children() for found in find(child)]

    networks = list(dict.fromkeys(find(model)))
    if len(networks) != 1:
        raise QatError(
            f"This format stores one transformers model, and this {type(model).__name__} holds "
            f"{len(networks)}. Pass the submodule to export, or choose another format."
        )
    return networks[0]
