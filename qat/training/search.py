"""The search for a precision that loses no more than a stated amount, by widening the tensors that disturb most."""

from __future__ import annotations

import logging
import math
import warnings
from bisect import bisect_left
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager
from dataclasses import replace
from functools import cache, partial
from typing import Any

from torch import Tensor, nn

from qat.config import QuantConfig, get_config
from qat.errors import ConfigError, QatError, QatWarning
from qat.intercept.recording import untouched
from qat.methods import matching
from qat.methods.widening import Ladder, Widened
from qat.quantizers import distributed
from qat.report.bench import Bench, Distance, float_outputs
from qat.report.probes import Sparing
from qat.simulation.attachment import detach
from qat.simulation.core import simulation_of, unwrapped
from qat.simulation.inputs import require_simulation, run_on, runs_on
from qat.training import operations

logger = logging.getLogger("qat")

_LEAST_SHARE = 0.01  # of the weights' noise that rounding them well is taken to leave


def search_precision(
    model: nn.Module,
    config: Any,
    batches: Iterable[Any],
    *,
    max_loss: float,
    validation: Iterable[Any] | None = None,
    metric: Callable[[nn.Module], float] | None = None,
    bits: Sequence[int] = (8, 16),
    forward: Callable[[Any], Any] | None = None,
) -> Widened:
    """Widen as few weights and activations as keep a float model's loss within a bound. The model is left as it was.

    It calibrates about ten times, and runs one batch for each tensor.

    Args:
        config: The precision to start from, with its target.
        batches: To calibrate on, as for `qat.calibrate`, with its `forward`.
        max_loss: How far below float's the metric may fall after calibration.
        validation: Other batches. On these, the metric is the share of float's predictions that the model keeps.
        metric: Or your own, of which more is better. It gets the model, in eval mode.
        bits: The widths that a tensor may be given, where the target takes them.
    """
    root, config, batches = unwrapped(model), get_config(config), _listed(batches, "batches")
    if (validation is None) == (metric is None):
        raise ConfigError("Give either validation=, for the agreement with float on those batches, or your metric=.")
    if simulation_of(root) is not None:
        raise QatError("search_precision takes a float model. Search before qat.prepare.")
    check_search(config, max_loss, bits)
    held_out = batches if validation is None else _listed(validation, "validation")
    runs = list(runs_on(root, batches, forward, "search_precision"))
    weights = {key: value.to("cpu", copy=True) for key, value in root.state_dict().items() if isinstance(value, Tensor)}
    score = metric or _Agreement(root, held_out, forward)

    def measure(module: nn.Module) -> float:
        with untouched(module, training=False):
            return float(score(model))

    @contextmanager
    def calibrated(config: QuantConfig) -> Iterator[nn.Module]:
        try:
            with operations.preparing(root, replace(config, methods=replace(config.methods, distill=0.0)), runs[0]):
                operations.calibrate(root, iter(runs))
            yield root
        finally:
            if (simulation := simulation_of(root)) is not None:
                detach(simulation)
            root.load_state_dict(weights, strict=False)

    probe = run_on(root, held_out[0], forward)
    return search(root, config, calibrated, measure, lambda _: probe(), max_loss, bits)


def _listed(batches: Iterable[Any], name: str) -> list[Any]:
    if isinstance(batches, Tensor | Mapping):
        raise QatError(f"search_precision takes an iterable as {name}, not one batch. Pass [batch].")
    if not (found := list(batches)):
        raise QatError(f"search_precision got nothing in {name}. Was the iterator already used up?")
    return found


def check_search(config: QuantConfig, max_loss: float, bits: Sequence[int]) -> None:
    if not 0 <= max_loss < math.inf:
        raise ConfigError(f"max_loss is {max_loss!r}; it must be 0 or more, in the units of the metric.")
    if not (bits and isinstance(bits, Sequence)) or not all(
        isinstance(width, int) and 2 <= width <= 16 for width in bits
    ):
        raise ConfigError(f"bits is {bits!r}; it must be the widths to widen to, from 2 to 16, such as [8, 16].")
    if not config.enabled or config.methods.average_bits is not None:
        raise ConfigError("The search starts from a quantized precision without methods.average_bits, such as a8w4.")


class _Agreement:
    """The share of the samples, tokens or pixels at which the first output has its largest value where float's has."""

    def __init__(self, model: nn.Module, batches: list[Any], forward: Callable[[Any], Any] | None) -> None:
        self.runs = [run_on(model, batch, forward) for batch in batches]
        self.masks = [batch.get("attention_mask") if isinstance(batch, Mapping) else None for batch in batches]
        with untouched(model, training=False):
            self.expected = list(self._predictions())

    def _predictions(self) -> Iterator[Tensor]:
        for run, mask in zip(self.runs, self.masks, strict=True):
            logits = next(iter(float_outputs(run())), None)
            if logits is None or matching.width(logits) < 2:
                raise QatError("The model returns no logits, so it has no predictions to agree on. Give a metric=.")
            classes, kept = logits.argmax(matching.axis(logits), keepdim=True), matching.masked_by(mask, logits)
            yield classes.flatten() if kept is None else classes[kept]

    def __call__(self, model: nn.Module) -> float:
        pairs = zip(self._predictions(), self.expected, strict=True)
        return sum(int((own == theirs).sum()) for own, theirs in pairs) / sum(map(len, self.expected))


def search(
    model: nn.Module,
    config: QuantConfig,
    calibrated: Callable[[QuantConfig], AbstractContextManager[nn.Module]],
    measure: Callable[[nn.Module], float],
    probe: Callable[[nn.Module], Any],
    max_loss: float,
    bits: Sequence[int],
) -> Widened:
    """Rank the tensors once, then bisect their number. Each trial is a whole calibration, so the result holds.

    Args:
        model: In float.
        calibrated: Gives that model calibrated under a config, for as long as it is entered.
        measure: Scores either; more is better.
        probe: Runs either on one batch, and returns its outputs.
    """

    def outputs(module: nn.Module) -> list[Tensor]:
        with untouched(module, training=False):
            return [output.clone() for output in float_outputs(probe(module))]

    def loss_of(module: nn.Module) -> float:
        loss = _mean(in_float - measure(module))
        return math.inf if math.isnan(loss) else loss

    @contextmanager
    def trial(config: QuantConfig) -> Iterator[nn.Module]:
        quiet = warnings.catch_warnings(action="ignore", category=QatWarning)  # most trials are meant to fall short
        with quiet, calibrated(replace(config, strict=False)) as module:
            yield module

    in_float, exact, distance = measure(model), outputs(model), Distance()
    if not math.isfinite(in_float):
        raise QatError(f"The float model's metric is {in_float}, so no loss can be measured.")
    with trial(config) as module:
        losses, start = {0: loss_of(module)}, require_simulation(module)
        distance.add(exact, outputs(module))
    logger.info("As %s, the loss is %.4g.", config.name, losses[0])
    if losses[0] <= max_loss:
        return Ladder(config, start.flow, start.plan, {}, bits).result(0, losses)

    nearest = replace(config.methods, rounding="nearest", compensate=False)
    with trial(replace(config, methods=nearest)) as module:
        noise = _noise_of_each(module, probe, distance.sqnr)
    ladder = Ladder(config, start.flow, start.plan, noise, bits)

    @cache
    def suffices(count: int) -> bool:
        with trial(ladder.config(count)) as module:
            losses[count] = loss_of(module)
        logger.info("With %d tensors widened, the loss is %.4g.", len(ladder.widths(count)), losses[count])
        return losses[count] <= max_loss

    count = bisect_left(range(len(ladder) + 1), True, lo=1, key=suffices)
    if count > len(ladder):
        raise QatError(
            f"No precision that the target '{config.target.name}' runs keeps the loss within {max_loss:g}. With all "
            f"{len(ladder.widths(len(ladder)))} tensors widened that can be, it is {losses[len(ladder)]:.4g}. Allow "
            "more, or train to win back the rest."
        )
    return ladder.result(count, losses)


def _noise_of_each(model: nn.Module, probe: Callable[[nn.Module], Any], sqnr: float | None) -> dict[str, float]:
    """What each tensor, rounded alone, adds to the outputs' noise. `sqnr` is that of the model as really calibrated."""
    bench = Bench(require_simulation(model), lambda _: probe(model), [None])
    if bench.sqnr is None:
        raise QatError("The model returns no float tensor, so there is nothing to rank its tensors by.")
    quantizers = bench.simulation.quantizers
    weights = {weight.name for weight in quantizers.weights}
    noise = {}
    for quantizer in (quantizer for quantizer in quantizers if quantizer.name in bench.statistics):
        alone = bench.compare(partial(Sparing, bench.simulation, spared=set(quantizers) - {quantizer}))
        noise[quantizer.name] = _power(alone)
    # The weights have their nearest codes here. What calibration really leaves of their noise shows in the whole.
    own = sum(value for name, value in noise.items() if name in weights)
    left = _power(sqnr) - (sum(noise.values()) - own)
    share = min(max(left / own, _LEAST_SHARE), 1.0) if own and sqnr is not None else 1.0
    found = distributed.from_all_ranks({name: noise[name] * (share if name in weights else 1) for name in noise})
    return {quantizer.name: sum(each.get(quantizer.name, 0.0) for each in found) for quantizer in quantizers}


def _power(sqnr: float | None) -> float:
    """Of the noise, over that of the signal. Outputs that are NaN count as all noise."""
    return 0.0 if sqnr is None else 1.0 if math.isnan(sqnr) else 10 ** (-sqnr / 10)


def _mean(value: float) -> float:
    by_rank = distributed.from_all_ranks(value)
    return sum(by_rank) / len(by_rank)
