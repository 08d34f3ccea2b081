"""The export at the end of a run, and what its real runtime makes of the file."""

import logging
import os
from pathlib import Path
from typing import Any

import torch
from lightning import LightningDataModule, LightningModule
from lightning_utilities.core.apply_func import apply_to_collection
from torch import Tensor

from qat.errors import ConfigError, QatError
from qat.tasks import console
from qat.tasks.calls import Call, forward_replaced, replay
from qat.tasks.job import Job, splits_of
from qat.tasks.measuring import tensors_in
from qat.tasks.results import Results
from qat.tasks.scores import evaluate

log = logging.getLogger(__name__)

_AUTO = "auto"


def check(job: Job, steps: list[list[Call]]) -> None:
    """Refuse, before training, an export that was asked for by name and cannot be made."""
    if job.settings["export"] not in (None, _AUTO):
        _check(job, steps)


def export(
    job: Job, module: LightningModule, data: LightningDataModule, steps: list[list[Call]], found: Results
) -> bool:
    """Add the export to `found`. False if the default one could not be made, which does not fail the run."""
    if job.settings["export"] is None or not job.precision.enabled:
        return True
    try:
        _check(job, steps)
        _export(job, module.cpu().eval(), data, steps, found)
    except QatError as error:
        again = f"qat-train from_run={console.short_path(job.folder)}"
        message = f"Not exported: {error}\nThe trained model is kept. To export it later: {again}"
        if job.settings["export"] != _AUTO:
            raise QatError(message) from error
        found["notes"].append(message)
        return False
    return True


def _destination(job: Job) -> tuple[Path, str]:
    """The path and the format. `export=` gives either one."""
    wanted = "onnx" if job.settings["export"] == _AUTO else job.settings["export"]
    path = Path(wanted).expanduser()
    if path.stem != path.name:
        return path.absolute(), path.suffix[1:].lower()
    name = wanted.lower().removeprefix(".")
    return job.folder / ("model" if name == "compressed-tensors" else f"model.{name}"), name


def _check(job: Job, steps: list[list[Call]]) -> None:
    from qat.export import check_format

    if not job.precision.enabled:
        raise ConfigError("export: precision=float quantizes nothing. Choose a precision, or leave export out.")
    path, format_name = _destination(job)
    check_format(job.precision, format_name)
    nearest = next(folder for folder in path.parents if folder.exists())
    if not (nearest.is_dir() and os.access(nearest, os.W_OK)):
        raise ConfigError(f"export: cannot write {path}, because {nearest} is not a writable folder.")
    called = sorted({call.path or "the module itself" for calls in steps for call in calls})
    if len(called) != 1:
        raise ConfigError(
            f"A file holds one network, but validation_step calls {', '.join(called) or 'none'}. "
            "Join them in the module's forward, and call self(...) in its steps."
        )


def _export(
    job: Job, module: LightningModule, data: LightningDataModule, steps: list[list[Call]], found: Results
) -> None:
    from qat.export import export

    path, format_name = _destination(job)
    log.info(f"Exporting {console.short_path(path)}")
    calls = [call for calls in steps for call in calls]
    network = module.get_submodule(calls[0].path)
    shapes = [[tensor.shape for tensor in tensors_in(call[1:])] for call in calls]
    # Some formats fix their input shapes, which a short last batch does not have.
    inputs = [call.inputs(module) for call, own in zip(calls, shapes, strict=True) if own == shapes[0]]
    exported = export(network, path, example_inputs=inputs[0], format=format_name, verify=inputs)

    found["files"]["export"] = str(path.relative_to(job.folder) if path.is_relative_to(job.folder) else path)
    figures: dict[str, Any] = {"title": f"exported {format_name}", "size_bytes": exported.size}
    found["stages"]["exported"] = figures
    if exported.verification is not None:
        found["notes"].append(str(exported.verification))
    if format_name == "onnx":
        figures["title"] = "ONNX Runtime"
        figures |= _evaluate_file(job, module, data, calls[0], path)


def _evaluate_file(
    job: Job, module: LightningModule, data: LightningDataModule, example: Call, path: Path
) -> dict[str, Any]:
    """Run the module's own evaluation steps, with the file in the place of its network."""
    from qat.export import load_runner

    run = load_runner(path)
    with torch.no_grad():
        (template,) = replay(module, [example])

    def forward(*args: Any, **kwargs: Any) -> Any:
        outputs = iter(run(*tensors_in([args, kwargs])))
        return apply_to_collection(template, Tensor, lambda _: next(outputs))

    trainer = job.evaluator(accelerator="cpu", devices=1)
    with forward_replaced(module.get_submodule(example.path), forward):
        return {split: evaluate(trainer, module, data, split) for split in splits_of(module, data)}
