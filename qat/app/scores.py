"""Running a module's own evaluation, and telling which of its metrics matters and which way is better."""

import re
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from typing import Any

from lightning import LightningDataModule, LightningModule, Trainer

from qat.app.job import Job, datamodule
from qat.errors import ConfigError
from qat.integrations.lightning.dry_run import replaced

Scores = dict[str, float]

_SPLIT = re.compile(r"^(val|valid|validation|test)[/_.-]|[/_.-](val|test)$", re.IGNORECASE)
_USUAL = (
    r"precision|recall|dice|iou|psnr|ssim|bleu|rouge|err"
    r"|(?<![a-z])(f1|auc|auroc|map|r2|top_?[15]|r?mse|mae|mape|[wc]er|fid|bpc)(?![a-z])"
)
# A loss comes before an unknown name, such as `kl` or `lr`, of which nobody can tell which way is better.
_PREFERRED = ("acc|^agreement$", "perplexity|ppl", f"^(?!.*loss).*({_USUAL})", "^loss$", "loss")
_LOWER_IS_BETTER = re.compile(r"loss|err|perplexity|nll|(?<![a-z])(ppl|r?mse|mae|mape|[wc]er|fid|bpc)(?![a-z])", re.I)


def evaluate(job: Job, trainer: Trainer, module: LightningModule, data: LightningDataModule, split: str) -> Scores:
    """What the module logs, without the split's name: `val_loss` and `test/loss` are both `loss`."""
    run = trainer.validate if split == "val" else trainer.test
    # As before a fit, so that a `random_split` in `setup` holds out the samples that training never saw.
    job.seed()
    with _set_up_as_for_fit(datamodule(data) or module):
        per_loader = run(module, datamodule=datamodule(data), verbose=False)
    logged = {name: float(value) for metrics in per_loader for name, value in metrics.items()}
    return {_SPLIT.sub("", name): value for name, value in logged.items() if not name.startswith("qat/")}


@contextmanager
def _set_up_as_for_fit(owner: LightningDataModule | LightningModule) -> Iterator[None]:
    """Many a `setup` makes its validation set only under `stage == "fit"`, and knows no stage "validate"."""

    def call(hook: Callable[..., None], stage: str) -> None:
        hook(stage="fit" if stage == "validate" else stage)

    with (
        replaced(owner, "setup", partial(call, owner.setup)),
        replaced(owner, "teardown", partial(call, owner.teardown)),
    ):
        yield


@dataclass(frozen=True)
class Headline:
    """The metric that tables show first, and that sweeps rank by."""

    name: str
    mode: str

    @classmethod
    def choose(cls, settings: dict[str, Any], logged: Iterable[str]) -> "Headline":
        names = list(logged)
        if not names:
            raise ConfigError("The module logs no metric to compare. Call self.log(...) in its validation_step.")
        preferred = (name for pattern in _PREFERRED for name in names if re.search(pattern, name, re.IGNORECASE))
        name = _SPLIT.sub("", settings["name"] or next(preferred, names[0]))
        if name not in names:
            raise ConfigError(f"metric.name: the module logs no {settings['name']!r}. It logs {', '.join(names)}.")
        return cls(name, settings["mode"] or ("min" if _LOWER_IS_BETTER.search(name) else "max"))


def is_share(name: str, value: float) -> bool:
    return ("acc" in name.lower() or name == "agreement") and 0 <= value <= 1


def show(name: str, value: float | None, spread: float | None = None) -> str:
    """A metric for a table. Accuracies between 0 and 1 are given in percent."""
    if value is None:
        return ""
    if is_share(name, value):
        return f"{100 * value:.2f}" + ("" if spread is None else f" ± {100 * spread:.2f}") + "%"
    return f"{value:#.4g}" + ("" if spread is None else f" ± {spread:.2g}")
