"""One Lightning fit, as a user runs it, and what is measured of it."""

import gc
import logging
import statistics
import time
import warnings
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import lightning
import torch
from speed_models import CONTRASTS, Workload, loss_of
from torch import Tensor, nn

WINDOW = 5  # steps between two waits for the device, so that the host can run ahead as it does in training
PROMPT, NEW_TOKENS = 16, 24


class Task(lightning.LightningModule):
    def __init__(self, net: nn.Module) -> None:
        super().__init__()
        self.net = net

    def training_step(self, x: Tensor) -> Tensor:
        return loss_of(self.net(x), x)

    def validation_step(self, x: Tensor) -> None:
        self.log("loss", loss_of(self.net(x), x), batch_size=len(x))

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return torch.optim.AdamW(self.parameters(), 1e-5, fused=True)


class Batches:
    """A few batches in turn. They are on the device already, so that no loader hides what a step costs."""

    def __init__(self, pool: list[Tensor], count: int) -> None:
        self.pool, self.count = pool, count

    def __len__(self) -> int:
        return self.count

    def __iter__(self) -> Iterator[Tensor]:
        return (self.pool[index % len(self.pool)] for index in range(self.count))


def changing_batches(workload: Workload) -> list[Tensor]:
    return [x * contrast if (x := workload.batch()).is_floating_point() else x for contrast in CONTRASTS]


class Stopwatch(lightning.Callback):
    """Args:
    after_first: Called, off the clock, when the first step is over.
    stop: The step after which to leave the fit, if that is before its end.
    """

    def __init__(self, device: str, after_first: Callable[[], Any], stop: int | None) -> None:
        self.on_gpu, self.after_first, self.stop = device == "cuda", after_first, stop
        self.seconds: dict[str, list[float]] = {"start": [], "step": [], "eval": [], "rest": []}
        self.peaks = dict.fromkeys(self.seconds, 0)
        self.last = time.perf_counter()

    def lap(self, part: str) -> None:
        if self.on_gpu:
            torch.cuda.synchronize()
            self.peaks[part] = max(self.peaks[part], torch.cuda.max_memory_allocated())
            torch.cuda.reset_peak_memory_stats()
        now = time.perf_counter()
        self.seconds[part].append(now - self.last)
        self.last = now

    def on_train_batch_end(self, trainer: lightning.Trainer, *_: Any) -> None:
        if trainer.global_step == 1:
            self.lap("start")
            self.after_first()
            self.last = time.perf_counter()
        elif trainer.global_step % WINDOW == 1:
            self.lap("step")
        trainer.should_stop |= trainer.global_step == self.stop

    def on_validation_start(self, *_: Any) -> None:
        self.lap("rest")

    def on_validation_end(self, *_: Any) -> None:
        self.lap("eval")


class Length(NamedTuple):
    windows: int  # of steps, after the first step
    eval_batches: int  # in the validation at the end
    stop: int | None = None


def fit(
    net: nn.Module,
    workload: Workload,
    pool: list[Tensor],
    length: Length,
    callbacks: list[lightning.Callback],
    after_first: Callable[[], Any] = tuple,
) -> dict[str, Any]:
    """Seconds to the end of the first step, for a step, for an eval batch and in all, and the most memory held."""
    logging.getLogger("lightning.pytorch").setLevel(logging.ERROR)
    steps, watch = length.windows * WINDOW + 1, Stopwatch(workload.device, after_first, length.stop)
    quiet = dict.fromkeys(("logger", "enable_checkpointing", "enable_progress_bar", "enable_model_summary"), False)
    trainer = lightning.Trainer(
        accelerator=workload.device,
        devices=1,
        precision="bf16-mixed" if workload.bf16 else "32-true",
        max_steps=steps,
        val_check_interval=steps,
        limit_val_batches=length.eval_batches,
        num_sanity_val_steps=0,
        callbacks=[*callbacks, watch],
        **quiet,
    )
    gc.collect()
    own = sum(tensor.nbytes for tensor in net.state_dict().values() if isinstance(tensor, Tensor))
    others = torch.cuda.memory_allocated() - own - pool[0].nbytes if watch.on_gpu else 0
    watch.lap("rest")
    watch.seconds["rest"], watch.peaks["rest"] = [], 0
    with warnings.catch_warnings(action="ignore"):  # among them ours, that a model with random weights fits badly
        trainer.fit(Task(net), Batches(pool, steps), Batches(pool, max(1, length.eval_batches)))
    watch.lap("rest")
    if not torch.nn.utils.get_total_norm(net.parameters()).isfinite():
        raise RuntimeError("the model has diverged")
    seconds = watch.seconds
    return {
        "start": seconds["start"][0],
        "step": statistics.median(seconds["step"]) / WINDOW,
        "eval": seconds["eval"][0] / length.eval_batches if length.eval_batches else None,
        "fit": sum(map(sum, seconds.values())),
        "memory": max(watch.peaks.values()) - others if watch.on_gpu else None,
        "peaks": {part: peak - others for part, peak in watch.peaks.items()},
        "windows": seconds["step"],
    }


def generation(net: nn.Module, device: str) -> Callable[[], Any]:
    """Greedy decoding of one sequence, in float32."""
    model, prompt = net.to(device).eval().model, torch.randint(1000, (1, PROMPT), device=device)
    lengths = {"min_new_tokens": NEW_TOKENS, "max_new_tokens": NEW_TOKENS}
    options = {"attention_mask": torch.ones_like(prompt), "do_sample": False, "use_cache": True, "pad_token_id": 0}
    return lambda: model.generate(prompt, **lengths, **options)
