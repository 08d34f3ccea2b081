"""A language model's head, for losses that multiply by its weight themselves so that no logits are ever held."""

from __future__ import annotations

from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from qat import torch_private
from qat.errors import QatError
from qat.intercept import adapters, scopes
from qat.simulation.core import Simulation
from qat.simulation.executor import Executor
from qat.simulation.sites import Site


class BackboneCall(NamedTuple):
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    result: Any


class Head:
    """Between the end of the backbone and the end of the model's call, `head.weight` is the quantized weight.

    The parameter stays where it is. A head that runs after all takes that, and is a site like any other.
    """

    def __init__(self, simulation: Simulation, network: Any) -> None:
        self.simulation, self.network, self.backbone = simulation, network, network.base_model
        self.layer: Any = adapters.computing(network.get_output_embeddings())
        self.last_call: BackboneCall | None = None  # within the model's call
        self._depth = 0  # of the calls that are open, those of wrappers included
        self._kind: Any = None  # of the open call
        self._runs_head: dict[Any, bool] = {}  # by kind of call, to spare those a second rounding
        self.has_run = False  # in the open call
        self._is_lent = False
        self._callers: list[nn.Module] = []
        self._hooks: list[Any] = [
            self.backbone.register_forward_hook(self._lend, with_kwargs=True),
            self.layer.register_forward_pre_hook(self._take_back),
        ]
        self.follow(network)

    @staticmethod
    def is_in(network: Any) -> bool:
        if not adapters.is_a(network, "transformers.modeling_utils", "PreTrainedModel"):
            return False
        head = network.get_output_embeddings()
        layer = None if head is None or adapters.is_lora(head) else adapters.computing(head)
        is_plain = isinstance(layer, nn.Linear) and torch_private.own_tensor(layer, "weight") is not None
        return is_plain and network.base_model is not network and not network.config.is_encoder_decoder

    def follow(self, caller: nn.Module) -> None:
        """Take calls of this module for calls of the model. PEFT's go straight to `forward`, past the model's hooks."""
        if caller not in self._callers:
            self._callers.append(caller)
            self._hooks.append(caller.register_forward_pre_hook(self._open, with_kwargs=True))
            self._hooks.append(caller.register_forward_hook(self._close, always_call=True))

    def remove(self) -> None:
        for hook in self._hooks:
            hook.remove()

    @property
    def is_open(self) -> bool:
        return self._depth > 0

    @property
    def site(self) -> Site | None:
        """None where its weight is not quantized."""
        scope = scopes.scope_of(self.layer)
        sites = None if scope is None else self.simulation.sites.by_key.get((scope.path, "linear", ""))
        site = sites[0] if sites else None
        return site if site and site.weights and site.weights[0][1].name not in self.simulation.disabled_names else None

    def weight(self) -> Tensor:
        """As the head would compute with it now."""
        weight, site, scope = torch_private.own_parameters(self.layer)["weight"], self.site, scopes.scope_of(self.layer)
        weight = weight.full_tensor() if torch_private.is_sharded(weight) else weight
        if site is None or scope is None or scope.begin is None:
            return weight
        call = scopes.current_call() or scope.begin(scope)
        if not isinstance(call, Executor):  # the model runs in float
            return weight
        with torch_private.without_modes():
            return call.weight(site, site.weights[0][1], weight, None)

    def _open(self, module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        # A method's own pass borrows nothing, and may end without the hook that closes a call.
        if self.simulation.executor is not None or (torch.compiler.is_compiling() and all(self._runs_head.values())):
            return
        torch_private.leave_graph("qat hands the head's quantized weight to the loss eagerly; use fullgraph=False")
        if not self._depth:
            options = ((name, value if isinstance(value, bool) else value is None) for name, value in kwargs.items())
            self._kind, self.has_run = (module.training, len(args), frozenset(options)), False
        self._depth += 1

    def _lend(self, module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any], result: Any) -> None:
        if not self._depth or self.simulation.executor is not None:
            return
        self.last_call = BackboneCall(args, kwargs, result)
        if self.site is None:
            self.simulation.sites.accept(self.layer.weight)
        elif not self._runs_head.get(self._kind):
            lent = vars(self.layer)["weight"] = self.weight()  # found before the parameter is
            self._is_lent = True
            self.simulation.sites.accept(lent)

    def _take_back(self, module: nn.Module, args: tuple[Any, ...]) -> None:
        if self._depth:
            self.has_run = True
            self._end_loan()

    def _end_loan(self) -> None:
        if self._is_lent:
            del vars(self.layer)["weight"]
            self._is_lent = False

    def _close(self, module: nn.Module, args: tuple[Any, ...], result: Any) -> None:
        if not self._depth or self.simulation.executor is not None:
            return
        self._depth -= 1
        if self._depth or self.last_call is None:
            return
        has_run, was_spared, self.last_call = self.has_run, self._runs_head.get(self._kind), None
        self._end_loan()
        if result is None:  # it has raised
            return
        self._runs_head[self._kind] = has_run
        site = self.site
        if site is not None and not has_run and (was_spared or site.inputs or site.output):
            lost = "its weight" if was_spared else "its activations"
            raise QatError(
                f"This call computed with the weight of {site.name} without running that layer, and so left {lost} in "
                "float. Leave the head in float with a rule, or use a loss that takes the logits."
            )
