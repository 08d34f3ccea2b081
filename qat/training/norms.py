"""Freezing BatchNorm, and measuring its statistics anew for the evaluations and checkpoints that count."""

from __future__ import annotations

import logging
from typing import Any

import torch
from torch import Tensor, nn

from qat import methods
from qat.config import QuantConfig
from qat.intercept import scopes
from qat.planning.planner import is_skipped
from qat.quantizers import distributed
from qat.torch_private import BatchNorm
from qat.training.loop import Loop

log = logging.getLogger(__name__)

_FEWEST_BATCHES = 8  # of a stream; fewer measure no better than the running averages do


class Norms:
    """The BatchNorm layers of the quantized part of a model, over one run."""

    def __init__(self, config: QuantConfig) -> None:
        self.config = config
        self._all: dict[str, BatchNorm] | None = None
        self._training: list[str] = []  # those that the user trains; a trainer hides that during validation
        self.frozen = False
        self._stale = False  # quantized steps have run since the statistics were measured
        # The running averages that a measurement replaced. Training goes on from these, so that it does not depend
        # on how often it is validated or stopped.
        self._replaced: dict[str, list[Tensor]] = {}

    def state_dict(self) -> dict[str, Any]:
        return {"stale": self._stale, "replaced": self._replaced, "training": self._training}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._stale, self._replaced, self._training = state["stale"], state["replaced"], state["training"]

    def modules(self, model: nn.Module) -> dict[str, BatchNorm]:
        if self._all is None:
            # A teacher or a critic that stays in float is left alone, unless nothing at all may change.
            self._all = {
                path: module
                for path, module in scopes.named_scopes(model)
                if isinstance(module, BatchNorm)
                and (self.config.mode == "calibrate" or not is_skipped(self.config.resolve(path, "conv")))
            }
        return self._all

    def before_batch(self, loop: Loop, freeze: bool | None) -> None:
        """`freeze` is what the schedule says, or None in the middle of an accumulated step."""
        norms = self.modules(loop.model)
        if loop.needs_batchnorm():
            freeze, self._replaced = False, {}
        with torch.no_grad():
            for path, saved in self._replaced.items():
                for buffer, value in zip(norms[path].buffers(recurse=False), saved, strict=True):
                    buffer.copy_(value)
        self._stale |= bool(self._replaced)
        self._replaced = {}

        if freeze is False and self.frozen:
            self.thaw()
        if not self.frozen:
            self._training = [path for path, norm in norms.items() if norm.training]
            if not freeze:
                self._stale = True
                return
            self.measure(loop)
            self.frozen, self._replaced = True, {}
        for norm in norms.values():
            if norm.training:  # Checked before every batch, because any hook may call `train()`.
                norm.eval()

    def untrained(self, model: nn.Module) -> list[BatchNorm]:
        """Those that are about to train, and still have the statistics they were made with."""
        norms = self.modules(model).values() if self.config.mode == "qat" else ()
        return [norm for norm in norms if norm.training and _has_initial_statistics(norm)]

    def agree(self, model: nn.Module) -> None:
        """Give all ranks the statistics of the first, since a checkpoint holds only one set.

        Ranges and folded weights depend on them. DDP does the same, but only as the next step begins; FSDP never does.
        """
        if distributed.is_distributed() and not self.frozen:
            statistics = [(norm.running_mean, norm.running_var) for norm in self.modules(model).values()]
            distributed.take_from_first_rank([part for pair in statistics for part in pair if part is not None])

    def thaw(self) -> None:
        if self.frozen and self._all is not None:
            for path in self._training:
                self._all[path].train()
        self.frozen = False

    def measure(self, loop: Loop) -> None:
        """Re-estimate the statistics, if the config asks for that and they are out of date. For all ranks to call."""
        model, switches = loop.model, self.config.methods
        if not (self._stale and self._training and switches.reestimate_batchnorm):
            return
        self._stale = False
        norms = {path: self.modules(model)[path] for path in self._training}
        with loop.batches(switches.reestimate_batches) as (batches, forward):
            if len(batches) < (1 if loop.rereads_data() else min(_FEWEST_BATCHES, switches.reestimate_batches)):
                log.info("There are too few batches to re-estimate BatchNorm; its averages stay.")
                return
            self._replaced = {
                path: [buffer.clone() for buffer in norm.buffers(recurse=False)] for path, norm in norms.items()
            }
            methods.reestimate_batchnorm(model, batches, forward=forward, norms=norms.values())


def _has_initial_statistics(norm: BatchNorm) -> bool:
    mean, variance = norm.running_mean, norm.running_var
    if mean is None or variance is None or nn.parameter.is_lazy(mean):
        return False
    return not mean.any() and bool((variance == 1).all())
