"""Distillation: the model's outputs, and those of its blocks, are pulled towards a teacher's.

The user's loss is out of reach, so the distillation loss enters as a gradient on those tensors. That gradient is sized
relative to the user's own, which makes it right under loss scaling, gradient accumulation and any reduction.
`distillation_loss` gives the same loss as a number, for training on it alone.
"""

from __future__ import annotations

import logging
import warnings
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.linalg import vector_norm

from qat import torch_private
from qat.config.methods import Methods
from qat.errors import ConfigError, QatError, QatWarning
from qat.intercept import wrappers
from qat.intercept.ops import Args, Kwargs
from qat.intercept.recording import tensors_in
from qat.intercept.scopes import Call, Scope, named_scopes, scope_of
from qat.methods import matching
from qat.methods.blocks import blocks_of
from qat.methods.teacher import Teacher, is_unit, teacher_of, whole
from qat.simulation import rerouting
from qat.simulation.core import Simulation, unwrapped
from qat.simulation.head import BackboneCall, Head
from qat.simulation.inputs import call_with
from qat.tables import some

logger = logging.getLogger("qat")

_TOKENS = 256  # whose logits are held at once
_EAGER = "qat runs the teacher for methods.distill eagerly; use fullgraph=False"

Pair = tuple[Tensor, Tensor]  # the student's, and the teacher's


class _Blocks:
    """What the blocks return in one pass: copies, since later ops may write to them."""

    def __init__(self, trains: bool) -> None:
        self._trains = trains
        self.outputs: dict[tuple[str, int], Tensor] = {}  # by path, and by which call of it
        self._without_gradient: list[str] = []
        self._calls: dict[str, int] = defaultdict(int)

    def note(self, path: str, output: Tensor) -> None:
        if torch.is_grad_enabled() == self._trains:
            self.keep((path, self._calls[path]), output)
        else:
            self._without_gradient.append(path)
        self._calls[path] += 1

    def keep(self, key: tuple[str, int], output: Tensor) -> None:
        self.outputs[key] = output.clone()

    def beside(self, theirs: _Blocks) -> dict[tuple[str, int], Pair]:
        both = [(key, own, theirs.outputs[key]) for key, own in self.outputs.items() if key in theirs.outputs]
        if self._without_gradient:
            message = (
                f"{some(self._without_gradient)} ran without gradients, which keeps methods.distill_blocks out. Under "
                "activation checkpointing, pass use_reentrant=False."
            )
            warnings.warn(message, QatWarning, stacklevel=2)
        return {key: (own, other) for key, own, other in both if own.shape == other.shape}


class _Lesson(_Blocks):
    """One training call. In its backward pass the outputs come first, and tell the blocks how hard to pull."""

    def __init__(self, switches: Methods) -> None:
        super().__init__(trains=True)
        self.switches = switches
        self.pairs: dict[tuple[str, int], Pair] = {}
        self._pass, self._sizes = -1, list[Pair]()  # of the user's gradient and the distillation's, at each output

    def keep(self, key: tuple[str, int], output: Tensor) -> None:
        self.outputs[key] = output.detach().clone()
        if output.requires_grad:
            output.register_hook(partial(self._at_block, key))

    def at_output(self, slopes: Tensor, gradient: Tensor | None) -> Tensor | None:
        if gradient is None:
            return None
        extra = matching.over_positions(slopes, matching.reached_by(gradient))
        sizes = vector_norm(gradient.detach().float()), vector_norm(extra).clamp(min=1e-20)
        if self._pass != torch_private.backward_pass():
            self._pass, self._sizes = torch_private.backward_pass(), []
        self._sizes.append(sizes)
        # The sum keeps about the size of the user's gradient, so that their learning rate still suits it.
        weight = self.switches.distill
        return ((gradient + extra / sizes[1] * (weight * sizes[0])) / (1 + weight**2) ** 0.5).to(gradient.dtype)

    def _at_block(self, key: tuple[str, int], gradient: Tensor | None) -> Tensor | None:
        if gradient is None or key not in self.pairs or self._pass != torch_private.backward_pass():
            return None
        extra = matching.block_gradient(*self.pairs[key], matching.reached_by(gradient))
        extra *= self.switches.distill_blocks / len(self.pairs)
        users, own = (vector_norm(torch.stack(sizes)) for sizes in zip(*self._sizes, strict=True))
        # Where the outputs all but agree, their gradient is no measure, and a block's own takes its place.
        size, weight = users / torch.maximum(own, vector_norm(extra)), self.switches.distill
        return (gradient + extra * (size * weight / (1 + weight**2) ** 0.5)).to(gradient.dtype)


class _Tap:
    """Hooks on the blocks. They stay, since the compiler would take new ones for another model."""

    def __init__(self) -> None:
        self.into: _Blocks | None = None
        self._is_hooked = False

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "into": None}

    def hook(self, simulation: Simulation) -> None:
        if self._is_hooked:
            return
        self._is_hooked, modules, paths = True, dict(named_scopes(simulation.model)), blocks_of(simulation)
        if paths and next(modules[paths[-1]].children(), None) is None:
            paths.pop()  # the head, whose result is the output
        simulation.hooks += [modules[path].register_forward_hook(partial(self._note, path)) for path in paths]
        logger.info("Distillation matches %d blocks.", len(paths))

    def _note(self, path: str, module: nn.Module, args: Args, result: Any) -> None:
        if self.into is not None:
            torch_private.leave_graph(_EAGER)
            _note(self.into, path, result)

    @contextmanager
    def filling(self, blocks: _Blocks | None) -> Iterator[None]:
        self.into = blocks
        try:
            yield
        finally:
            self.into = None


@torch_private.only_inlined
def _note(blocks: _Blocks, path: str, result: Any) -> None:
    for output in _outputs(result)[:1]:
        blocks.note(path, output)


class Distillation(Teacher):
    def __init__(self, simulation: Simulation) -> None:
        super().__init__(simulation)
        self.tap = _Tap()
        self.is_the_loss = False  # inside `distillation_loss`, where no gradient is added

    def matches_blocks(self, simulation: Simulation) -> bool:
        """Another teacher has other blocks, or another basis at their outputs."""
        if matches := self.has_weights and simulation.config.methods.distill_blocks > 0:
            self.tap.hook(simulation)
        return matches

    def before_call(self, call: Call) -> None:
        switches = call.owner.config.methods
        if switches.distill_blocks and not self.is_the_loss:
            torch_private.leave_graph(_EAGER)
            _open(self, call.owner)

    def after_call(self, call: Call, module: nn.Module, args: Args, kwargs: Kwargs, result: Any) -> Any:
        if torch.is_grad_enabled() and not self.is_the_loss:
            torch_private.leave_graph(_EAGER)
            _distill(self, call.owner, module, args, kwargs, result)
        return result


@torch_private.only_inlined
def _open(method: Distillation, simulation: Simulation) -> None:
    is_due = torch.is_grad_enabled() and method.matches_blocks(simulation)
    method.tap.into = _Lesson(simulation.config.methods) if is_due else None


def _outputs(result: Any) -> list[Tensor]:
    """Scalars are losses that the model computed itself, and objects deep inside a result are caches."""
    found = {id(x): x for x in tensors_in(result, depth=2) if x.is_floating_point() and x.ndim > 0}
    return list(found.values())


def _paired(method: Teacher, scope: Scope, result: Any, answer: Any) -> list[Pair]:
    own, theirs = _outputs(result), _outputs(answer)
    pairs = [(x, y) for x, y in zip(own, theirs, strict=False) if x.shape == y.shape]
    if not (pairs or method.has_weights):
        shapes = [[tuple(x.shape) for x in outputs] for outputs in (own, theirs)]
        raise QatError(
            f"{scope.path or 'The model'} returns tensors of the shapes {shapes[0]}, and its teacher {shapes[1]}. "
            "The teacher must return the same logits or features."
        )
    return pairs


def _unpaired(scope: Scope) -> str:
    return f"{scope.path or 'The model'} returns no float tensor of the same shape in training and eval"


@torch_private.only_inlined
def _distill(
    method: Distillation, simulation: Simulation, module: nn.Module, args: Args, kwargs: Kwargs, result: Any
) -> None:
    scope, lesson, theirs = scope_of(module), method.tap.into, _Blocks(trains=False)
    with method.tap.filling(theirs if lesson else None):
        if scope is None or next(module.parameters(), None) is None:
            return
        lesson = lesson if isinstance(lesson, _Lesson) else _Lesson(simulation.config.methods)
        for head in rerouting.heads(simulation):
            if head.is_open and module is head.backbone:
                _distill_hidden(method, lesson, head, BackboneCall(tuple(args), kwargs, result))
                break
            if head.last_call is not None and module is head.network and not head.has_run:
                _distill_hidden(method, lesson, head, head.last_call)
                break
        else:
            _distill_outputs(lesson, scope, _paired(method, scope, result, method.answer(scope, args, kwargs)))
    lesson.pairs = lesson.beside(theirs)


def _distill_outputs(lesson: _Lesson, scope: Scope, pairs: list[Pair]) -> None:
    if not pairs:
        warnings.warn(f"{_unpaired(scope)}, so it is not distilled.", QatWarning, stacklevel=2)
    for output, answer in pairs:
        if output.grad_fn is not None:
            # A hook, not a wrapper: a model may already have computed its loss from this very tensor.
            _hook(output, partial(lesson.at_output, matching.output_slopes(output, answer, lesson.switches)))


def _hook(output: Tensor, change: Callable[[Tensor | None], Tensor | None]) -> None:
    """Accelerate returns float32 copies of the tensors from which a model has computed its loss."""
    assert output.grad_fn is not None
    source, place = output.grad_fn.next_functions[0] if output.grad_fn.name() == "ToCopyBackward0" else (None, 0)
    if source is None:
        output.register_hook(change)
    else:
        source.register_prehook(lambda grads: (*grads[:place], change(grads[place]), *grads[place + 1 :]))


@torch.no_grad()
def _distill_hidden(method: Distillation, lesson: _Lesson, head: Head, call: BackboneCall) -> None:
    """A loss that holds no logits is still distilled over the vocabulary: a few tokens at a time, through the head."""
    hidden, backbone, network = call.result[0], scope_of(head.backbone), scope_of(head.network)
    if backbone is None or network is None or hidden.grad_fn is None:
        return
    cap = getattr(head.network.config.get_text_config(), "final_logit_softcapping", None)
    weight, bias = head.weight().float(), None if head.layer.bias is None else whole(head.layer.bias).float()

    def logits(states: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        plain = F.linear(states.to(weight.dtype), weight, bias)
        return torch.tanh(plain / cap) * cap if cap else plain

    answer = _outputs(method.answer(backbone if method.has_weights else network, call.args, call.kwargs))[0]
    answers: Iterable[Tensor] = answer.flatten(0, -2).split(_TOKENS)
    if method.has_weights:
        own = method.weights_of(head.simulation.model, head.layer)
        answers = (logits(states, own["weight"], own["bias"]) for states in answers)
    else:
        _paired(method, network, hidden.new_empty(()).expand(*hidden.shape[:-1], len(weight)), answer)
    parts = []
    for states, teacher in zip(hidden.flatten(0, -2).split(_TOKENS), answers, strict=True):
        student = logits(states, weight, bias)
        slope = 1 - (student / cap).square() if cap else 1
        parts.append((matching.output_slopes(student, teacher, lesson.switches) * slope) @ weight)
    hidden.register_hook(partial(lesson.at_output, torch.cat(parts).float().view(hidden.shape)))


def distillation_loss(model: nn.Module, inputs: Any, *, mask: Tensor | None = None) -> Tensor:
    """Run a model and its teacher, and return the loss of `methods.distill`, for training on that alone.

    It needs no labels. While the model has no teacher, as in calibration, it is 0 and refuses a backward pass.

    Args:
        model: A prepared model or a part of one, such as the network in a LightningModule.
        inputs: A tensor, a tuple of positional arguments, or a mapping of keyword arguments.
        mask: Zero at the samples, tokens or pixels to leave out. By default, the `attention_mask` among the inputs.
    """
    if (scope := scope_of(unwrapped(model))) is not None and scope.owner.enabled and not scope.owner.executor:
        method = teacher_of(scope.owner)
        if not isinstance(method, Distillation):
            raise ConfigError("distillation_loss needs the teacher that methods.distill keeps. Set methods.distill=1.")
        torch_private.leave_graph(_EAGER)
        return _loss(method, scope, model, inputs, mask)
    device = next((x.device for x in tensors_in(call_with(model, inputs))), None)
    zero = torch.zeros((), device=device, requires_grad=torch.is_grad_enabled())
    if zero.requires_grad:
        zero.register_hook(_refuse_backward)
    return zero


def _refuse_backward(gradient: Tensor) -> None:
    raise QatError(
        "The model runs in float, so distillation_loss has nothing to train. Prepare it, or give the trainer the "
        "callback, with a quantized precision, methods.distill=1 and schedule.start=0."
    )


@torch_private.only_inlined
def _loss(method: Distillation, scope: Scope, model: nn.Module, inputs: Any, mask: Tensor | None) -> Tensor:
    switches = scope.owner.config.methods
    own, theirs = None, None
    if method.matches_blocks(scope.owner):
        own, theirs = _Blocks(torch.is_grad_enabled()), _Blocks(trains=False)
    # DDP would take the teacher's pass for the student's last, and Dynamo would compile it.
    caller = next(each for each in wrappers.peeled(model) if is_unit(each) or each is scope.module)
    with method.tap.filling(theirs):
        answer = call_with(lambda *args, **kwargs: method.answer(scope, args, kwargs, caller), inputs)
    try:
        method.is_the_loss = True
        with method.tap.filling(own):
            pairs = _paired(method, scope, call_with(model, inputs), answer)
    finally:
        method.is_the_loss = False
    if not pairs:
        raise QatError(f"{_unpaired(scope)}, so there is nothing to distil. Pass the module that returns the logits.")
    blocks = list(own.beside(theirs).values()) if own and theirs else []
    if mask is None and isinstance(inputs, Mapping):
        mask = inputs.get("attention_mask")
    elif mask is not None and all(matching.masked_by(mask, x) is None for x, _ in [*pairs, *blocks]):
        raise QatError(
            f"The mask has the shape {tuple(mask.shape)}, which fits no output, as {tuple(pairs[0][0].shape)}."
        )
    losses = [matching.output_loss(x, y, matching.masked_by(mask, x), switches) for x, y in pairs]
    share = switches.distill_blocks / max(len(blocks), 1)
    losses += [share * matching.block_loss(x, y, matching.masked_by(mask, x)) for x, y in blocks]
    return torch.stack(losses).sum()
