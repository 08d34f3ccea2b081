"""The inputs of one block after another, as the float weights and the quantized ones give them.

A block is run again on what it was called with. Where it reads only the results and the arguments of the block before,
those are handed on. Otherwise the model is run up to it.
"""

from __future__ import annotations

import copy
from collections.abc import Callable, Container, Iterator, Sequence
from contextlib import contextmanager, suppress
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from qat.intercept import scopes
from qat.intercept.ops import Args, Kwargs
from qat.intercept.recording import tensors_in, untouched
from qat.methods.originals import Originals
from qat.quantizers import distributed
from qat.quantizers.ranges import Quantizer
from qat.quantizers.weights import WeightQuantizer
from qat.simulation.core import Simulation
from qat.simulation.deployed import DeployedLayer
from qat.simulation.executor import Executor
from qat.simulation.injection import Run, executing
from qat.simulation.sites import Site

_BYTES = 2**30  # of one block's inputs in one stream. Batches beyond that are left out there, save the first


class Enough(BaseException):
    """Ends a pass early. It is no `Exception`, so that the model's own handlers let it through."""


class Pass(Executor):
    """Eval mode, with float or quantized weights. Those in `rewritten` are taken as they are stored, and so are biases.

    Activations stay in float. A layer that is fitted to their noise gives up signal, which training cannot win back.
    """

    def __init__(
        self, simulation: Simulation, rewritten: Container[Quantizer], is_quantized: bool, scope: scopes.Scope
    ) -> None:
        super().__init__(simulation, scope)
        self.rewritten, self.is_quantized = rewritten, is_quantized

    def activation(self, quantizer: Quantizer, x: Tensor) -> Tensor:
        return x

    def weight(self, site: Site, quantizer: WeightQuantizer, weight: Tensor, bias: Tensor | None) -> Tensor:
        if quantizer in self.rewritten or not (self.is_quantized and quantizer.ready):
            return weight
        return DeployedLayer(site, bias, quantizer).values(weight.detach())

    def resized_weight(self, quantizer: WeightQuantizer, weight: Tensor) -> Tensor:
        return super().resized_weight(quantizer, weight) if self.is_quantized else weight


class Inputs(NamedTuple):
    """One call of a block, and what tells its sites from those of its other calls."""

    arguments: dict[int | str, Any]  # by position or keyword
    label: str
    counts: dict[Any, int]
    autocast: torch.dtype | None


class Pair(NamedTuple):
    exact: Inputs
    quantized: Inputs


# For each argument of a block: which of the results of the block before it is, or None for the same argument of that.
_Links = dict[int | str, int | None]


class Streams:
    def __init__(
        self, simulation: Simulation, runs: Sequence[Run], rewritten: Container[Quantizer], originals: Originals
    ) -> None:
        self.simulation, self.runs, self.rewritten, self.originals = simulation, runs, rewritten, originals
        self.modules = dict(scopes.named_scopes(simulation.model))
        self.path: str | None = None
        self._by_batch: list[list[Pair]] = []
        self._own = {id(part): part for part in (*simulation.model.modules(), *simulation.model.parameters())}
        self._device = simulation.quantizers.device.type

    @property
    def pairs(self) -> list[Pair]:
        return [pair for pairs in self._by_batch for pair in pairs]

    def called(self) -> set[str]:
        """The modules whose `forward` the first batch runs, on any rank."""
        found: set[str] = set()
        for run in self.runs[:1]:
            self._watch(run, False, self.modules, lambda path, *_: found.add(path))
        return found.union(*distributed.from_all_ranks(found))

    def move_to(self, path: str, is_repeated: bool) -> None:
        """Hold the inputs of this block. Those before it must be rounded by now."""
        with self.originals.in_place():
            links, first = self._first_batch(path, is_repeated)
        size = sum(x.nbytes for inputs in first for x in tensors_in(inputs.arguments) if id(x) not in self._own)
        count = min(len(self.runs), *distributed.from_all_ranks(max(1, _BYTES // max(1, size))))
        held = [] if links is None else self._by_batch[:count]
        handed = [pairs[0] if len(pairs) == 1 else None for pairs in held] + [None] * (count - len(held))
        self._by_batch, held = [], []

        def stream(is_quantized: bool) -> Iterator[list[Inputs]]:
            for run, pair in zip(self.runs, handed, strict=False):
                if pair is None or links is None:
                    yield self._capture(run, is_quantized, path, is_repeated)
                else:
                    yield [self._hand_on(pair[is_quantized], is_quantized, links, first[0])]

        with untouched(self.simulation.model, training=False):
            with self.originals.in_place():
                exact = list(stream(False))
            self._by_batch = [list(map(Pair, *calls)) for calls in zip(exact, stream(True), strict=True)]
        self.path = path

    def replay(self, inputs: Inputs, make: Callable[[scopes.Scope], Pass]) -> Any:
        """Run the block under an executor. The caller has put the model in eval mode."""

        def begin(scope: scopes.Scope) -> Pass:
            call = make(scope)
            call.label, call.counts = inputs.label, dict(inputs.counts)
            return call

        assert self.path is not None
        arguments = self._copy(inputs.arguments)
        args = [value for key, value in arguments.items() if isinstance(key, int)]
        kwargs = {key: value for key, value in arguments.items() if isinstance(key, str)}
        casting = torch.autocast(self._device, inputs.autocast, inputs.autocast is not None, cache_enabled=False)
        with executing(self.simulation, begin), casting, suppress(Enough):
            return self.modules[self.path].forward(*args, **kwargs)

    def results(self, inputs: Inputs, is_quantized: bool) -> list[Tensor]:
        result = self.replay(inputs, lambda scope: Pass(self.simulation, self.rewritten, is_quantized, scope))
        return list(tensors_in(result))

    def _copy(self, arguments: dict[int | str, Any]) -> dict[int | str, Any]:
        """A block may write to its inputs, or add to a cache among them."""
        clones = {id(x): x.detach().clone() for x in tensors_in(arguments) if id(x) not in self._own}
        return copy.deepcopy(arguments, self._own | clones)

    def _first_batch(self, path: str, is_repeated: bool) -> tuple[_Links | None, list[Inputs]]:
        calls: list[Inputs] = []
        given: dict[str, dict[int | str, Any]] = {}

        def note(at: str, call: Pass, arguments: dict[int | str, Any]) -> None:
            given[at] = arguments
            if at == path:
                calls.append(self._inputs(call, arguments))
                if not is_repeated:
                    raise Enough

        for run in self.runs[:1]:
            self._watch(run, False, [path, *filter(None, [self.path])], note)
        if is_repeated or not calls or self.path not in given or [len(pairs) for pairs in self._by_batch[:1]] != [1]:
            return None, calls
        with untouched(self.simulation.model, training=False):
            results = self.results(self._by_batch[0][0].exact, False)
        links: _Links = {}
        for key, value in given[path].items():
            equal = [index for index, result in enumerate(results) if _is_same(result, value)]
            if not equal and given[self.path].get(key, links) is not value:
                return None, calls
            links[key] = equal[0] if equal else None
        return links, calls

    def _hand_on(self, inputs: Inputs, is_quantized: bool, links: _Links, like: Inputs) -> Inputs:
        results = self.results(inputs, is_quantized)
        arguments = {key: inputs.arguments[key] if index is None else results[index] for key, index in links.items()}
        return like._replace(arguments=arguments)

    def _capture(self, run: Run, is_quantized: bool, path: str, is_repeated: bool) -> list[Inputs]:
        calls: list[Inputs] = []

        def note(at: str, call: Pass, arguments: dict[int | str, Any]) -> None:
            calls.append(self._inputs(call, arguments))
            if not is_repeated:
                raise Enough

        self._watch(run, is_quantized, [path], note)
        return calls

    def _inputs(self, call: Pass, arguments: dict[int | str, Any]) -> Inputs:
        autocast = torch.get_autocast_dtype(self._device) if torch.is_autocast_enabled(self._device) else None
        with _unseen(call):
            return Inputs(self._copy(arguments), call.label, dict(call.counts), autocast)

    def _watch(self, run: Run, is_quantized: bool, paths: Sequence[str] | dict[str, nn.Module], note: _Note) -> None:
        def begin(scope: scopes.Scope) -> Pass:
            call = _Watching(self.simulation, self.rewritten, is_quantized, scope)
            call.watch({path: self.modules[path] for path in paths}, note)
            return call

        with untouched(self.simulation.model, training=False), executing(self.simulation, begin), suppress(Enough):
            run()


_Note = Callable[[str, Pass, dict[int | str, Any]], object]


class _Watching(Pass):
    """Tells of each call of some modules, just before their `forward` runs."""

    def watch(self, modules: dict[str, nn.Module], note: _Note) -> None:
        self.watched, self.note = modules, note
        vars(self)["shortcuts"] = dict.fromkeys(map(type, modules.values()), _Watching._meet)

    def enter(self, args: Args, kwargs: Kwargs) -> None:
        assert self.scope is not None
        self._meet(self.scope, args, kwargs)

    def _meet(self, scope: scopes.Scope, args: Args, kwargs: Kwargs) -> None:
        if self.watched.get(scope.path) is scope.module:
            self.note(scope.path, self, dict([*enumerate(args), *kwargs.items()]))


@contextmanager
def _unseen(call: Pass) -> Iterator[None]:
    scope, call.scope = call.scope, None
    try:
        yield
    finally:
        call.scope = scope


def _is_same(result: Tensor, value: Any) -> bool:
    return isinstance(value, Tensor) and value.dtype == result.dtype and torch.equal(result, value)


def correspond(exact: Tensor, quantized: Tensor) -> Tensor:
    """Whether two tensors hold the same things in the same places. A router or a detector may have chosen others."""
    if exact.shape != quantized.shape or not exact.numel():
        return exact.new_zeros((), dtype=torch.bool)
    exact = exact.float()
    return (quantized - exact).square().mean() < 0.5 * exact.square().mean()
