"""Distillation from the weights that the model had when quantization began.

The user's loss is out of reach, so the distillation loss enters as a gradient on the model's outputs. That gradient is
sized relative to the user's own, which makes it right under loss scaling, gradient accumulation and any reduction.
"""

from __future__ import annotations

import warnings
from collections.abc import Callable
from functools import partial
from itertools import chain
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from qat import torch_private
from qat.config.methods import Methods
from qat.errors import QatError, QatWarning
from qat.intercept.ops import Args, Kwargs
from qat.intercept.recording import tensors_in
from qat.intercept.scopes import Call, Scope, module_path, scope_of
from qat.simulation import rerouting
from qat.simulation.core import Method, Simulation
from qat.simulation.head import BackboneCall, Head
from qat.simulation.injection import executing

_TOKENS = 256  # whose logits are held at once


class _Forward(nn.Module):
    """A module's forward without its own hooks, which have run already."""

    def __init__(self, scope: Scope) -> None:
        super().__init__()
        self.inner, self.scope = scope.module, scope

    def forward(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        return self.scope.forward(args, kwargs)


def _named_tensors(module: nn.Module, remove_duplicate: bool = True) -> list[tuple[str, Tensor]]:
    options: dict[str, Any] = {"remove_duplicate": remove_duplicate}
    return list(chain(module.named_parameters(**options), module.named_buffers(**options)))


def _own_copy(value: Any) -> Any:
    return value.clone() if isinstance(value, Tensor) else value  # a forward may change its input in place


class Distillation(Method):
    def __init__(self, simulation: Simulation) -> None:
        super().__init__()
        self.buffer_of: dict[str, str] = {}  # by each name that a tensor has in the model
        named: dict[int, str] = {}
        for name, tensor in self._learned(simulation):
            if id(tensor) not in named:
                named[id(tensor)] = f"teacher_{len(named)}"
                self.register_buffer(named[id(tensor)], tensor.detach().clone())
            self.buffer_of[name] = named[id(tensor)]

    @staticmethod
    def _learned(simulation: Simulation) -> list[tuple[str, Tensor]]:
        """Parameters and running statistics. Other buffers are tables and caches, which the teacher shares."""
        tensors = [
            (module_path(name), tensor)
            for name, tensor in _named_tensors(simulation.model, remove_duplicate=False)
            if isinstance(tensor, nn.Parameter) or name.rpartition(".")[2] in ("running_mean", "running_var")
        ]
        if any(torch_private.is_sharded(tensor) for _, tensor in tensors):
            raise QatError("Distillation needs a whole copy of the weights, which FSDP lacks. Set methods.distill=0.")
        return tensors

    @torch.no_grad()
    def before_ranges(self, simulation: Simulation, run: Callable[[], Any]) -> None:
        for name, tensor in self._learned(simulation):
            if name in self.buffer_of:
                self.get_buffer(self.buffer_of[name]).copy_(tensor)

    def after_call(self, call: Call, module: nn.Module, args: Args, kwargs: Kwargs, result: Any) -> Any:
        if torch.is_grad_enabled():
            torch_private.leave_graph("qat runs the teacher for methods.distill eagerly; use fullgraph=False")
            _distill(self, call.owner, module, args, kwargs, result)
        return result

    def teach(self, simulation: Simulation, scope: Scope, args: Args, kwargs: Kwargs) -> list[Tensor] | None:
        """The outputs of one module with the teacher's weights, in eval mode; None if it has no weights."""
        tensors = {}
        for name, tensor in _named_tensors(scope.module):
            buffer = self.buffer_of.get(module_path(f"{scope.path}.{name}" if scope.path else name))
            if buffer is not None:
                tensors[f"inner.{name}"] = self.get_buffer(buffer).to(tensor.dtype)
        if not tensors:
            return None
        training = [module for module in scope.module.modules() if module.training]
        try:
            for module in training:
                module.training = False
            with torch.no_grad(), executing(simulation, lambda _: None):
                inputs = tuple(map(_own_copy, args)), {name: _own_copy(value) for name, value in kwargs.items()}
                return _outputs(torch.func.functional_call(_Forward(scope), tensors, inputs))
        finally:
            for module in training:
                module.training = True


def _outputs(result: Any) -> list[Tensor]:
    """Scalars are losses that the model computed itself, and objects deep inside a result are caches."""
    found = {id(x): x for x in tensors_in(result, depth=2) if x.is_floating_point() and x.ndim > 0}
    return list(found.values())


@torch_private.only_inlined
def _distill(
    method: Distillation, simulation: Simulation, module: nn.Module, args: Args, kwargs: Kwargs, result: Any
) -> None:
    scope = scope_of(module)
    for head in rerouting.heads(simulation):
        if head.is_open and module is head.backbone:
            return _distill_hidden(method, head, BackboneCall(tuple(args), kwargs, result))
        if head.last_call is not None and module is head.network and not head.has_run:
            return _distill_hidden(method, head, head.last_call)
    answers = None if scope is None else method.teach(simulation, scope, args, kwargs)
    if scope is None or answers is None:
        return
    pairs = [(x, answer) for x, answer in zip(_outputs(result), answers, strict=False) if x.shape == answer.shape]
    if not pairs:
        name = scope.path or "The model"
        message = f"{name} returns no float tensor of the same shape in training and eval, so it is not distilled."
        warnings.warn(message, QatWarning, stacklevel=2)
    switches = simulation.config.methods
    for output, answer in pairs:
        if output.grad_fn is not None:
            # A hook, not a wrapper: a model may already have computed its loss from this very tensor.
            _hook(output, partial(_blend, _gradient(output, answer, switches), switches.distill))


def _hook(output: Tensor, change: Callable[[Tensor | None], Tensor | None]) -> None:
    """Accelerate returns float32 copies of the tensors from which a model has computed its loss."""
    assert output.grad_fn is not None
    source, place = output.grad_fn.next_functions[0] if output.grad_fn.name() == "ToCopyBackward0" else (None, 0)
    if source is None:
        output.register_hook(change)
    else:
        source.register_prehook(lambda grads: (*grads[:place], change(grads[place]), *grads[place + 1 :]))


@torch.no_grad()
def _distill_hidden(method: Distillation, head: Head, call: BackboneCall) -> None:
    """A loss that holds no logits is still distilled over the vocabulary: a few tokens at a time, through the head."""
    simulation, hidden = head.simulation, call.result[0]
    backbone, layer = scope_of(head.backbone), scope_of(head.layer)
    answers = None if backbone is None else method.teach(simulation, backbone, call.args, call.kwargs)
    if not answers or layer is None or hidden.grad_fn is None:
        return
    weight, switches = head.weight().float(), simulation.config.methods
    cap = getattr(head.network.config.get_text_config(), "final_logit_softcapping", None)
    parts = []
    for own, theirs in zip(*(x.flatten(0, -2).split(_TOKENS) for x in (hidden, answers[0])), strict=True):
        student = F.linear(own.float(), weight, None if head.layer.bias is None else head.layer.bias.float())
        teacher = (method.teach(simulation, layer, (theirs,), {}) or [student])[0]
        if cap:
            student, teacher = (torch.tanh(logits / cap) * cap for logits in (student, teacher))
        slope = 1 - (student / cap).square() if cap else 1
        parts.append((_gradient(student, teacher, switches) * slope) @ weight)
    hidden.register_hook(partial(_blend, torch.cat(parts).float().view(hidden.shape), switches.distill))


def _gradient(student: Tensor, teacher: Tensor, switches: Methods) -> Tensor:
    """Of the distillation loss with respect to the student's output, up to a factor."""
    student, teacher = student.detach().float(), teacher.float()
    classes = 1 if student.ndim > 3 else -1
    if switches.distill_loss == "mse" or student.ndim == 1 or student.shape[classes] == 1:
        return (student - teacher).nan_to_num(0, 0, 0)
    temperature = switches.distill_temperature
    return ((student / temperature).softmax(classes) - (teacher / temperature).softmax(classes)).nan_to_num(0)


def _blend(extra: Tensor, weight: float, gradient: Tensor | None) -> Tensor | None:
    if gradient is None:
        return None
    if gradient.ndim == 3:  # a token that the user's loss leaves out, as it does padding and prompts, stays out
        extra = extra * gradient.ne(0).any(-1, keepdim=True)
    size = torch.linalg.vector_norm(gradient.detach().float()) / torch.linalg.vector_norm(extra).clamp(min=1e-20)
    # The sum keeps about the size of the user's gradient, so that their learning rate still suits it.
    return ((gradient + extra * (weight * size)) / (1 + weight**2) ** 0.5).to(gradient.dtype)
