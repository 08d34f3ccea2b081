"""Runs the float model and writes down its dataflow."""

from __future__ import annotations

import weakref
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from itertools import chain
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from qat import torch_private
from qat.intercept import attention, experts, expressions, ops
from qat.intercept.callers import Origin
from qat.intercept.dataflow import BUFFER, CONSTANT, INPUT, MASK, MAX_OCCURRENCES, PARAMETER, Node, Operand, Statistics
from qat.intercept.matching import AmbiguousLine, line_of
from qat.intercept.scopes import Call, Scope, module_path

# The mildest stand-ins for -inf in common use: among a tensor's values, and as the number that fills masked places.
_MASK_LEVEL = -1e4
_FILL_LEVEL = -100
_WRITES = ("__set__", "__setitem__", "__iadd__", "__isub__", "__imul__", "__itruediv__")


def is_mask(tensor: Tensor) -> bool:
    """Whether the values are those of an additive attention mask."""
    if torch.compiler.is_compiling() or tensor.numel() == 0 or tensor.is_meta:
        return False
    if tensor.layout != torch.strided or tensor.is_complex():
        return False
    low, high = (float(value) for value in tensor.detach().aminmax())
    return low <= -1e30 or (low <= 0.99 * _MASK_LEVEL and high <= 0)


def tensors_in(value: Any, depth: int = 6) -> Iterator[Tensor]:
    """The tensors in nested containers, dataclasses and plain objects."""
    if isinstance(value, Tensor):
        yield value
    elif depth > 0 and not isinstance(value, (nn.Module, type)):
        items = value if isinstance(value, (list, tuple)) else ()
        fields = value if isinstance(value, Mapping) else getattr(value, "__dict__", {})
        slots = [
            getattr(value, name, None) for name in getattr(value, "__dataclass_fields__", ()) if name not in fields
        ]
        for item in chain(items, fields.values(), slots):
            yield from tensors_in(item, depth - 1)


def _is_followed(tensor: Tensor) -> bool:
    """Complex values are never quantized, but whatever comes back from them depends on the input."""
    return tensor.is_floating_point() or tensor.is_complex()


def _floats(value: Any, depth: int = 6) -> list[Tensor]:
    return [tensor for tensor in tensors_in(value, depth) if _is_followed(tensor)]


class _Value(NamedTuple):
    sources: frozenset[str]
    direct: bool = True
    learned: bool = False  # has passed a layer with weights, so it is no mask


_UNKNOWN = _Value(frozenset({CONSTANT}))


class Recorder:
    """Follows float tensors through one run of a model."""

    def __init__(self, model: nn.Module, inside_attention: bool, in_eval: bool, numbered: bool) -> None:
        self.model = model
        self.inside_attention = inside_attention
        self.in_eval = in_eval
        self.numbered = numbered
        self.nodes: list[Node] = []
        self.passes: list[dict[str, list[Origin]]] = []  # for each outermost call: the lines that call each module
        self.returned: set[str] = set()
        self._values: dict[int, tuple[weakref.ref[Tensor], _Value, int]] = {}
        self._writes: dict[int, tuple[weakref.ref[Tensor], _Value, int]] = {}
        self._clock = 0
        self._inputs = 0
        self.indices: list[Tensor] = []  # the integer inputs
        self.singles: set[str] = set()  # the nodes whose result is one value, but no scalar
        # A training pass may move parameters, as it does a codebook's. Each is copied before its first write.
        parameters = () if in_eval else model.named_parameters()
        self._unwritten = {PARAMETER + module_path(name): p for name, p in parameters if type(p) is nn.Parameter}
        self._written: list[tuple[Tensor, Tensor, Tensor]] = []
        self.routers = experts.routers(model) if numbered else set()
        self._name_state()

    def record(self, run: Callable[[], Any]) -> list[Node]:
        try:
            with _Recording(self, None, Scope(self, None, "", self.model, False)):
                result = run()
        finally:
            for parameter, memory, values in self._written:
                parameter.data = memory.copy_(values)
        results = self.sources_of(result)
        return [
            replace(node, returned=True, is_result=node.key in results) if node.key in self.returned else node
            for node in self.nodes
        ]

    def begin(self, scope: Scope) -> Call:
        return _Recording(self, scope.owner, scope)

    def _name_state(self) -> None:
        for prefix, named in ((PARAMETER, self.model.named_parameters()), (BUFFER, self.model.named_buffers())):
            for name, tensor in named:
                self.bind(tensor, _Value(frozenset({prefix + module_path(name)})))

    def bind(self, tensor: Tensor, value: _Value) -> None:
        self._clock += 1
        self._values[id(tensor)] = weakref.ref(tensor), value, self._clock

    def overwrite(self, tensor: Tensor, value: _Value) -> None:
        base = torch_private.view_base(tensor)
        self.bind(tensor, value)
        if base is not tensor:
            value = _mixed([value, self.find(base) or _UNKNOWN])
            self.bind(base, value)
        self._writes[id(base)] = weakref.ref(base), value, self._clock

    def find(self, tensor: Tensor) -> _Value | None:
        entry = self._values.get(id(tensor))
        if entry is None or entry[0]() is not tensor:
            if not isinstance(tensor, nn.Parameter):
                return None
            self.bind(tensor, _UNKNOWN)
            self._name_state()  # FSDP swaps parameters in as it goes
            entry = self._values[id(tensor)]
        _, value, time = entry
        base = torch_private.view_base(tensor)
        write = self._writes.get(id(base))
        if write is not None and write[0]() is base and write[2] > time:  # changed through another view
            return _mixed([value, write[1]])
        return value

    def before_write(self, target: Any) -> None:
        value = self.find(target) if self._unwritten and isinstance(target, Tensor) else None
        for source in value.sources if value else ():
            if (parameter := self._unwritten.pop(source, None)) is not None:
                self._written.append((parameter, parameter.data, parameter.data.clone()))

    def as_input(self, tensor: Tensor) -> None:
        if self.find(tensor) is None:
            self.bind(tensor, _Value(frozenset({f"{INPUT}{self._inputs}"})))
            self._inputs += 1

    def is_state(self, tensor: Tensor) -> bool:
        value = self.find(torch_private.view_base(tensor))
        return value is not None and Operand(tuple(value.sources), value.direct).tensor is not None

    def sources_of(self, result: Any) -> set[str]:
        """The sources of what a call returned, scalars aside: those are losses and metrics."""
        found: set[str] = set()
        for tensor in _floats(result):
            if (value := self.find(tensor)) is not None:
                # A batch of one, squeezed, is a scalar too.
                found |= value.sources if tensor.ndim > 0 else value.sources & self.singles
        return found


def _mixed(values: list[_Value]) -> _Value:
    return _Value(frozenset().union(*(v.sources for v in values)), False, any(v.learned for v in values))


def _note_call(lines: dict[str, list[Origin]], scope: Scope, parent: Scope, here: expressions.Caller) -> None:
    origin = parent.path, line_of(here, numbered=True)
    if not (scope.is_loss or parent.is_loss) and origin not in lines.setdefault(scope.path, []):
        lines[scope.path].append(origin)


class _Recording(Call):
    """The recorder's mode for one outermost call or, without an owner, for the code around those."""

    def __init__(self, recorder: Recorder, owner: Any, scope: Scope) -> None:
        super().__init__(owner, scope)
        self.recorder = recorder
        if recorder.numbered and owner is not None:
            recorder.passes.append({})
            self.note_call = partial(_note_call, recorder.passes[-1])

    def enter(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        for tensor in tensors_in([args, kwargs]):
            if _is_followed(tensor):
                self.recorder.as_input(tensor)
            else:
                self.recorder.indices.append(torch_private.view_base(tensor))

    def leave(self, module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any], result: Any) -> Any:
        self.recorder.returned |= self.recorder.sources_of(result)
        return result

    def met_ambiguous(self, error: AmbiguousLine) -> None:
        """The line is noted as a new one."""

    def run_opaque(self, scope: Scope, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        # It may have no range yet, and must not take one from this pass.
        x = next(tensors_in([args, kwargs]))
        result = x.clone()
        self.recorder.bind(result, _mixed([self._value(x), _UNKNOWN]))
        return result

    def __torch_function__(self, func: Any, types: Any, args: ops.Args = (), kwargs: ops.Kwargs | None = None) -> Any:
        kwargs = kwargs or {}
        scope = self.scope
        if scope is None or func in ops.FACTORIES or torch_private.is_sharding_op(func):
            return func(*args, **kwargs)
        name = getattr(func, "__name__", str(func))
        if args and (name in _WRITES or (name.endswith("_") and not name.endswith("__"))):
            self.recorder.before_write(args[0])
        index = ops.INDEX.get(func)
        if index is not None:
            op = ops.OPS[index]
            if op is ops.MULTI_HEAD or (op.kind == "attention" and self.recorder.inside_attention):
                return attention.decompose(self, op, args, kwargs)
            return self.run(scope, op, func, args, kwargs)

        result = func(*args, **kwargs)
        outputs = _floats(args[0] if name == "__setitem__" else result, 2)
        operands = _floats([args, kwargs], 3) if outputs else []
        if not operands:
            return result
        if name in ("max", "amax") and len(operands) == 1:
            self._follow_maximum(operands[0], outputs[0])
        elif name in ("__getitem__", "index_select") and self._is_lookup(args):
            table = self._value(args[0])
            self.recorder.bind(outputs[0], _Value(table.sources | {INPUT + "indices"}, False, True))
        elif func in ops.VIEWS or name == "__get__":
            self._follow_view(next(tensors_in([args, kwargs])), outputs)
        elif func in ops.BROADCASTS:
            for operand, output in zip(operands, outputs, strict=True):
                self._follow_view(operand, [output])
        elif func in ops.MOVES:
            self._follow_move(name, operands, outputs, [*args, *kwargs.values()])
        else:
            writes = outputs[0] is operands[0]
            self._add(scope, ops.Op(name, in_place=writes), operands, outputs, (), {}, known=False)
        return result

    def run(self, scope: Scope, op: ops.Op, function: Callable[..., Any], args: ops.Args, kwargs: ops.Kwargs) -> Any:
        operands = op.operands(args, kwargs)
        result = function(*args, **kwargs)
        if any(map(_is_followed, operands)):
            pole = ops.pole(op, getattr(function, "__name__", ""), args, kwargs)
            self._add(scope, op, operands, _floats(result, 2), args, kwargs, pole=pole)
        return result

    def _follow_view(self, source: Tensor, outputs: list[Tensor]) -> None:
        value = self.recorder.find(source)
        for output in outputs:
            if value is not None and output is not source:
                self.recorder.bind(output, value._replace(direct=False))

    def _follow_maximum(self, source: Tensor, output: Tensor) -> None:
        """It passes over masked places, as in the pooling of padded sequences."""
        value = self.recorder.find(source)
        if value is not None:
            self.recorder.bind(output, _Value(value.sources - {MASK}, False, value.learned))

    def _is_lookup(self, args: ops.Args) -> bool:
        """Whether an integer input picks rows of a parameter, as in a hand-written embedding."""
        if not (args and isinstance(args[0], nn.Parameter) and args[0].ndim == 2):
            return False
        bases = [torch_private.view_base(index) for index in tensors_in(args[1:], 2) if index.ndim > 0]
        return any(base is given for base in bases for given in self.recorder.indices)

    def _follow_move(self, name: str, operands: list[Tensor], outputs: list[Tensor], arguments: list[Any]) -> None:
        if self.owner is None and all(self.recorder.find(operand) is None for operand in operands):
            return
        values = [self._value(operand) for operand in operands[1 if name in ("copy_", "fill_", "zero_") else 0 :]]
        for fill in arguments:
            if isinstance(fill, float) and fill != 0:
                values.append(_Value(frozenset({MASK if fill <= _FILL_LEVEL else CONSTANT})))
            elif isinstance(fill, int) and fill <= _FILL_LEVEL:
                values.append(_Value(frozenset({MASK})))
        value = _mixed(values or [_UNKNOWN])
        if outputs[0] is not operands[0]:
            self.recorder.bind(outputs[0], value)
        elif not self.recorder.is_state(outputs[0]) or (self.recorder.in_eval and value.learned):
            # A buffer that a deployed model fills with results, such as a KV cache, is no weight from then on.
            self.recorder.overwrite(outputs[0], value)

    def _value(self, tensor: Tensor, may_be_mask: bool = True) -> _Value:
        if not _is_followed(tensor):
            return _Value(frozenset())
        value = self.recorder.find(tensor) or _UNKNOWN
        if may_be_mask and not value.learned and not isinstance(tensor, nn.Parameter) and is_mask(tensor):
            return value._replace(sources=value.sources | {MASK})
        return value

    def _add(
        self,
        scope: Scope,
        op: ops.Op,
        operands: list[Tensor],
        outputs: list[Tensor],
        args: ops.Args,
        kwargs: ops.Kwargs,
        known: bool = True,
        pole: int | None = None,
    ) -> None:
        recorder = self.recorder
        roles = [op.role(slot, operand) for slot, operand in enumerate(operands)]
        outside = self.owner is None
        is_layer = "weight" in roles or "factor" in roles
        if outside and not is_layer and not any((recorder.find(operand) or _UNKNOWN).learned for operand in operands):
            return  # preparing the batch, or the optimizer at work
        values = [
            self._value(operand, role in ("data", "mask") and "weight" not in roles)
            for operand, role in zip(operands, roles, strict=True)
        ]
        described = tuple(
            Operand(
                tuple(sorted(value.sources)),
                value.direct,
                role,
                op.layout(slot, operands, args, kwargs) if role in ("weight", "factor") else None,
            )
            for slot, (value, role) in enumerate(zip(values, roles, strict=True))
        )
        line = line_of(expressions.running(), recorder.numbered)
        expression = line.expression + self.label
        in_place = op.writes_in_place(args, kwargs)
        is_complex = any(tensor.is_complex() for tensor in (*operands, *outputs))
        node = Node(
            scope.path,
            op.kind,
            expression,
            min(self.count((scope.path, op.kind, expression)), MAX_OCCURRENCES - 1),
            "router" if op.kind == "linear" and scope.module in recorder.routers else _exact_kind(op, args, kwargs),
            described,
            function=line.function,
            outline=line.outline,
            known=known,
            outside=outside,
            loss=scope.is_loss or ops.is_loss(op.kind),
            updates_state=in_place and recorder.is_state(operands[0]),
            unsupported=_unsupported(op, args, kwargs, is_complex),
            rank=outputs[0].ndim if outputs else 0,
            statistics=self._statistics(args, kwargs) if op is ops.BATCH_NORM else None,
            in_eval=recorder.in_eval,
            in_training=not recorder.in_eval,
            is_complex=is_complex,
            pole=pole,
            depthwise=op.kind == "conv"
            and _is_depthwise(operands[1], args[6] if args[6:] else kwargs.get("groups", 1)),
            stands_in=op is ops.BATCH_NORM and scope.frozen_norm is not None,
        )
        recorder.nodes.append(node)
        if node.updates_state:
            return
        if node.rank > 0 and outputs[0].numel() == 1:
            recorder.singles.add(node.key)
        learned = is_layer or any(value.learned for value in values)
        value = _Value(frozenset({node.key}), True, learned)
        for index, output in enumerate(outputs):
            # A result that is not quantized, such as an LSTM's cell state, lies on no grid.
            write = recorder.overwrite if in_place else recorder.bind
            write(output, value if index < op.outputs else _mixed([value, _UNKNOWN]))

    def _statistics(self, args: ops.Args, kwargs: ops.Kwargs) -> Statistics | None:
        names: list[Any] = []
        for argument in ("running_mean", "running_var", "weight", "bias"):
            tensor = ops.BATCH_NORM.argument(argument, args, kwargs)
            value = _UNKNOWN if tensor is None else self._value(tensor, may_be_mask=False)
            names.append(Operand(tuple(value.sources), value.direct).tensor)
            if names[-1] is None and (tensor is not None or argument.startswith("running")):
                return None
        mean, variance, weight, bias = names
        return Statistics(mean, variance, weight, bias, ops.BATCH_NORM.argument("eps", args, kwargs, 1e-5))


def _exact_kind(op: ops.Op, args: ops.Args, kwargs: ops.Kwargs) -> str:
    if op.kind == "hardtanh" and [op.argument(name, args, kwargs) for name in ("min_val", "max_val")] == [0, 6]:
        return "relu6"
    return op.kind


def _is_depthwise(weight: Tensor, groups: int) -> bool:
    return groups > 1 and weight.shape[:2] == (groups, 1)


def _unsupported(op: ops.Op, args: ops.Args, kwargs: ops.Kwargs, is_complex: bool) -> str:
    if is_complex:
        return "a layer on complex numbers cannot be quantized: skip its module with a rule"
    if "max_norm" in op.names and op.argument("max_norm", args, kwargs) is not None:
        return "an embedding with max_norm rewrites its weight in each pass: set max_norm=None, or skip its module"
    if "sparse" in op.names and op.argument("sparse", args, kwargs):
        return "an embedding with sparse gradients cannot be quantized: set sparse=False"
    return ""


@contextmanager
def untouched(model: nn.Module, training: bool) -> Iterator[None]:
    """Run a model in one mode without gradients; then put its modes, buffers and the random state back."""
    modes = [(module, module.training) for module in model.modules()]
    buffers = [(buffer, buffer.clone()) for buffer in model.buffers() if not nn.parameter.is_lazy(buffer)]
    slots = [(m, *item) for m, _ in modes for item in m.named_buffers(recurse=False)] if training else []
    devices = {tensor.device.index for tensor in model.parameters() if tensor.is_cuda}
    try:
        for module, _ in modes:
            # Norms have no training branch worth seeing, and may refuse a batch of one there.
            module.training = training and not isinstance(module, torch_private.NormWithStatistics)
        with torch.inference_mode(False), torch.no_grad(), torch.random.fork_rng(devices), torch_private.eager():
            yield
    finally:
        for module, mode in modes:
            module.training = mode
        for module, name, buffer in slots:
            # A running average may be assigned anew. A table of another size is a cache, whose size the model notes.
            now = getattr(module, name, None)
            if now is not buffer and isinstance(now, Tensor) and now.shape == buffer.shape:
                setattr(module, name, buffer)
        with torch.no_grad():
            for buffer, saved in buffers:
                if buffer.shape == saved.shape and not buffer.is_inference():
                    buffer.data.copy_(saved)
