"""What the phases need from a trainer, and calibrating on its batches."""

from __future__ import annotations

import logging
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from qat import torch_private
from qat.config import QuantConfig
from qat.errors import QatError
from qat.methods.layers import left_out
from qat.quantizers import distributed
from qat.simulation.attachment import detach
from qat.simulation.core import Simulation, simulation_of
from qat.simulation.injection import Run
from qat.simulation.inputs import run_on
from qat.training import operations
from qat.training.clock import Progress
from qat.training.reading import Randomness, first_batches

log = logging.getLogger(__name__)

Forward = Callable[[Any], Any]


class Loop(ABC):
    """A trainer, as the phases see it. An adapter gives the four abstract methods, and may refine the others."""

    model: nn.Module
    calibration_data: Iterable[Any] | None = None  # in place of the training data

    @abstractmethod
    def progress(self) -> Progress: ...

    @abstractmethod
    def randomness(self) -> Randomness: ...

    @abstractmethod
    def training_batches(self, count: int) -> list[Any]:
        """Up to `count`. The trainer must still get every one of its own."""

    @abstractmethod
    def forward_for(self, batches: list[Any]) -> Forward:
        """What runs the model on one of these batches as a training step would, and trains nothing."""

    def rereads_data(self) -> bool:
        """Whether `training_batches` starts over each time, so that few batches mean that there are no more."""
        return True

    def needs_batchnorm(self) -> bool:
        """Whether BatchNorm must take statistics from the next batch, whatever the schedule says."""
        return False

    def trained(self) -> set[Tensor]:
        """The parameters that optimizers step in place."""
        return {parameter for parameter in self.model.parameters() if parameter.requires_grad}

    def rounding_obstacles(self, config: QuantConfig) -> Iterable[str]:
        """This trainer's reasons not to round at `schedule.compensate`."""
        return ()

    def obstacles(self, simulation: Simulation) -> Iterator[str]:
        """All reasons not to round at `schedule.compensate`."""
        schedule, methods = simulation.config.schedule, simulation.config.methods
        is_share = schedule.compensate is not None and schedule.compensate.unit == "fraction"
        if is_share and not self.progress().length_is_known:
            yield "the run's length is unknown"
        if not schedule.calibration_batches:
            yield "schedule.calibration_batches is 0"
        yield from self.rounding_obstacles(simulation.config)
        if methods.distill or methods.quantized_share < 1 or methods.oscillation != "none":
            yield "distillation, quantization noise and oscillation control act on quantized steps"
        if any(map(torch_private.is_sharded, simulation.model.parameters())):
            yield "FSDP has no whole weights to round"
        for weight in left_out(simulation):
            yield f"compensation cannot rewrite {weight.name}"
        trained = self.trained()
        for weight in simulation.quantizers.weights:
            if weight.source is not None and weight.source.local() not in trained:
                yield f"{weight.name} is not being trained, and rounding would change it"

    def will_round_late(self, config: QuantConfig, simulation: Simulation) -> bool:
        return config.schedule.compensate is not None and config.mode == "qat" and not any(self.obstacles(simulation))

    def warm_up(self) -> None:
        """Leave the model in float for the next batch."""
        if (simulation := simulation_of(self.model)) is not None:
            log.info("The float warm-up drops the ranges that the model came with. It is calibrated again afterwards.")
            detach(simulation)

    def start(self, config: QuantConfig, untrained_norms: Sequence[Any]) -> None:
        """Give the model ranges to train on, unless it has them."""
        simulation = simulation_of(self.model)
        if simulation is not None and untrained_norms:
            detach(simulation)  # Its ranges come from statistics that the first step would overturn.
        if simulation is None or untrained_norms or not simulation.quantizers.calibrated:
            self.calibrate(
                config,
                self.calibration_data,
                untrained_norms,
                lambda new: bool(untrained_norms) or self.will_round_late(config, new),
            )

    @contextmanager
    def batches(self, count: int, data: Iterable[Any] | None = None) -> Iterator[tuple[list[Any], Forward]]:
        """Up to `count` batches, of `data` or else of the training data, and the `forward=` that runs one."""
        with torch.inference_mode(False), self.randomness().isolated():
            batches = self.training_batches(count) if data is None else first_batches(data, count)
            # A step may hold collectives, as FSDP's does, so all ranks must run equally many.
            batches = [batch for batch in batches if batch is not None]
            batches = batches[: min(distributed.from_all_ranks(len(batches)))]
            yield batches, self.forward_for(batches)

    def calibrate(
        self,
        config: QuantConfig,
        data: Iterable[Any] | None,
        untrained_norms: Sequence[Any] = (),
        postpones: operations.Postpones | None = None,
    ) -> None:
        """Prepare the model if it is not yet, and set its ranges. If that fails, it stays float."""
        with self.batches(config.schedule.calibration_batches, data) as (batches, forward), ExitStack() as undo:
            if not batches:
                raise QatError("There is no batch to calibrate on. Is the data empty, or an iterator that is used up?")
            runs: list[Run] = [run_on(self.model, batch, forward) for batch in batches]
            if untrained_norms:
                _first_statistics(self.model, untrained_norms, runs)
            if simulation_of(self.model) is None:
                with operations.preparing(self.model, config, runs[0]) as simulation:
                    undo.callback(detach, simulation)
            operations.calibrate(self.model, iter(runs), postpones)
            undo.pop_all()


def _first_statistics(model: nn.Module, norms: Sequence[Any], runs: list[Run]) -> None:
    """Calibration runs in eval mode, where an untrained BatchNorm gives values nothing like those of training."""
    log.info("%d BatchNorm layers are untrained, so their statistics are measured before calibration.", len(norms))
    with ExitStack() as stack:
        for module in model.modules():
            stack.callback(setattr, module, "training", module.training)
            module.training = False
        for norm in norms:
            stack.callback(setattr, norm, "momentum", norm.momentum)
            norm.training, norm.momentum = True, None  # a plain average over the batches
        for run in runs:
            run()
    distributed.take_from_first_rank([part for norm in norms for part in (norm.running_mean, norm.running_var)])
