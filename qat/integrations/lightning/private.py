"""Every private Lightning name that the package uses, the insides of its loops included.

`tests/integrations/lightning/test_private.py` fails when one of them moves.
"""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

from lightning.fabric.utilities.distributed import DistributedSamplerWrapper
from lightning.pytorch import Callback, LightningModule, Trainer
from lightning.pytorch.strategies.launchers.multiprocessing import _MultiProcessingLauncher
from torch.nn import Module

from qat import torch_private
from qat.integrations.lightning.packages import in_both, is_a

LOGGERS = "_loggers"  # the attribute behind `Trainer.loggers`


def callbacks(trainer: Any) -> list[Callback]:
    return trainer.callbacks  # a connector sets it, so the class does not declare it


def wrapped_optimizers(trainer: Trainer) -> list[Any]:
    """What `LightningModule.optimizers()` gives."""
    return trainer.strategy._lightning_optimizers


def logs_this_step(trainer: Trainer) -> bool:
    return trainer._logger_connector.should_update_logs


def averaged_model(callback: Any) -> Module | None:
    return callback._average_model


def averaging_needs_batchnorm(trainer: Trainer) -> bool:
    """Whether this is the extra epoch in which stochastic weight averaging measures BatchNorm's statistics anew."""
    return trainer.fit_loop._skip_backward


def leave_sigterm_to_caller(trainer: Any) -> None:
    """Lightning would exit with status 0 and save nothing, and starts a collective inside its signal handler.

    It still calls the handler that was there before it.
    """
    trainer._signal_connector._sigterm_notifier_fn = lambda *_: None


def spawn_launchers() -> tuple[type, ...]:
    return in_both(_MultiProcessingLauncher)


def around_return_from_spawn(launcher: Any, wrapper: Callable[[Callable[[], None], Trainer, str | None], None]) -> None:
    """Have `wrapper(recover, trainer, weights_path)` take what spawned processes hand back to the main one."""
    recover = launcher._recover_results_in_main_process

    @functools.wraps(recover)
    def wrapped(self: Any, output: Any, trainer: Trainer) -> None:
        wrapper(functools.partial(recover, self, output, trainer), trainer, output.weights_path)

    launcher._recover_results_in_main_process = wrapped


# Data


def train_source(trainer: Trainer) -> Any:
    """Has `is_defined()`, `dataloader()`, and the `instance` that gives that. It exists outside `fit` too."""
    return trainer.fit_loop._data_source


def set_up_train_loader(trainer: Trainer) -> None:
    trainer.fit_loop.setup_data()


def combined_train_loader(trainer: Trainer) -> Any:
    return trainer.fit_loop._combined_loader


def combined_val_loader(trainer: Trainer) -> Any:
    """The one that validates inside `fit`."""
    return trainer.fit_loop.epoch_loop.val_loop._combined_loader


def fetcher(trainer: Trainer) -> Any:
    """Takes `(batch, batch_idx, dataloader_idx)` from its `iterator`, and may hold some ahead in `batches`."""
    return trainer.fit_loop._data_fetcher


def loader_positions(combined: Any) -> list[dict[str, Any]]:
    return combined._state_dicts()


def set_loader_positions(combined: Any, positions: list[dict[str, Any]]) -> None:
    combined._load_state_dicts(positions)


def own_sampler(sampler: Any) -> Any:
    """The user's sampler, which Lightning wraps to deal it among the ranks."""
    return sampler.dataset._sampler if is_a(sampler, DistributedSamplerWrapper) else sampler  # type: ignore[attr-defined]


def to_device(trainer: Trainer, batch: Any) -> Any:
    """What Lightning does to a batch between the loader and the step."""
    batch = trainer.precision_plugin.convert_input(batch)
    batch = trainer.lightning_module._on_before_batch_transfer(batch, dataloader_idx=0)
    return trainer.strategy.batch_to_device(batch, dataloader_idx=0)


# The place of the fit loop


class Place(NamedTuple):
    inside_batch: bool  # its step has run, but not all of its hooks
    validation_due: bool
    exhausted: bool  # the epoch has no batch left


def place(trainer: Trainer) -> Place:
    loop = trainer.fit_loop.epoch_loop
    batches: Any = loop.batch_progress  # its trackers count more than their declared type says
    inside_batch = batches.total.completed < batches.total.processed
    return Place(
        inside_batch,
        validation_due=inside_batch and fetcher(trainer) is not None and loop._should_check_val_fx(fetcher(trainer)),
        exhausted=batches.is_last_batch or batches.current.processed >= trainer.num_training_batches,
    )


def batches_begun(trainer: Trainer) -> int:
    """In this epoch."""
    return trainer.fit_loop.epoch_loop.batch_progress.current.ready


def start_next_epoch(trainer: Trainer, finished: int, inside_batch: bool) -> None:
    """Have a restored trainer go on after the epoch with the index `finished`."""
    fit_loop, epoch_loop = trainer.fit_loop, trainer.fit_loop.epoch_loop
    if inside_batch:
        epoch_loop.batch_progress.increment_completed()
        epoch_loop._batches_that_stepped += 1
    elif fit_loop.restarted_mid_epoch:
        return  # Saved after the epoch's last validation: Lightning ends the epoch itself.
    _count_epochs(trainer, started=finished + 1, finished=finished + 1)
    for loop in (fit_loop, epoch_loop, epoch_loop.val_loop):
        loop.on_iteration_done()  # No longer "restarting", so the epoch begins like any other.


def reopen_epoch(trainer: Trainer, index: int) -> None:
    """Have a restored trainer go on inside an epoch, which it may count as finished."""
    _count_epochs(trainer, started=index + 1, finished=index)
    trainer.fit_loop.restarting = True
    trainer.fit_loop.update_restart_stage()


def _count_epochs(trainer: Trainer, started: int, finished: int) -> None:
    progress: Any = trainer.fit_loop.epoch_progress
    for tracker in (progress.total, progress.current):
        tracker.ready = tracker.started = started
        tracker.processed = tracker.completed = finished


def is_compiled(module: LightningModule) -> bool:
    """Whether torch.compile runs the module, or a part of it."""
    return module._compiler_ctx is not None or any(map(torch_private.is_compiled, module.modules()))
