"""The export at the end of a run, and what its real runtime makes of the file."""

import logging
import math
import os
import re
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

import torch
from lightning import LightningDataModule, LightningModule
from lightning_utilities.core.apply_func import apply_to_collection
from torch import Tensor

from qat.app import console
from qat.app.calls import Call, replay
from qat.app.job import Job, mistakes_in, splits_of
from qat.app.measuring import Reference, tensors_in
from qat.app.results import Results, score
from qat.app.scores import evaluate
from qat.errors import ConfigError, QatError
from qat.export import check_format, formats, load_runner
from qat.export import export as write
from qat.export.file_format import GraphFormat
from qat.export.ports import in_floats
from qat.files import lack_of_room
from qat.integrations.lightning.dry_run import replaced
from qat.planning.placement import missing_kernels
from qat.simulation.core import simulation_of
from qat.tasks.language import CausalLM, read_weights

log = logging.getLogger(__name__)

_AUTO = "auto"
_TOLERANCE = 0.02  # between the perplexities of a model and of its file


def check(job: Job, steps: list[list[Call]]) -> None:
    """Refuse, before training, an export that was asked for by name and cannot be made."""
    if job.settings["export"] not in (None, _AUTO):
        with mistakes_in("export"):
            _check(job, steps)


def export(
    job: Job,
    module: LightningModule,
    data: LightningDataModule,
    reference: Reference | None,
    steps: list[list[Call]],
    found: Results,
) -> bool:
    """Add the export to `found`. False if the default one could not be made, which does not fail the run."""
    if job.settings["export"] is None:
        return True
    try:
        _check(job, steps)
        _export(job, module.cpu().eval(), data, reference, steps, found)
    except QatError as error:
        again = f"qat-train from_run={console.short_path(job.folder)}"
        message = f"Not exported: {error}\nThe trained model is kept. To export it later: {again}"
        if job.settings["export"] != _AUTO or lack_of_room(error):
            raise QatError(message) from error
        found["notes"].append(message)
        return False
    return True


def _destination(job: Job) -> tuple[Path, formats.FileFormat]:
    """The path and the format. `export=` gives either one."""
    usual = "tflite" if job.precision.target.runtime == "litert" else "onnx"
    wanted = usual if job.settings["export"] == _AUTO else job.settings["export"]
    path = Path(wanted).expanduser()
    if path.suffix:
        # The jobs of a sweep would overwrite each other's file.
        return job.folder / path.name if job.sweep else path.absolute(), formats.by_suffix(path)
    chosen = formats.by_name(wanted)
    return job.folder / f"model{chosen.suffix or ''}", chosen


def _check(job: Job, steps: list[list[Call]]) -> None:
    path, chosen = _destination(job)
    check_format(job.precision, chosen.name)
    if job.settings["export_options"]["accelerator"] and (chosen.name, job.precision.target.delegate) != ("pte", "arm"):
        raise ConfigError("export_options.accelerator applies only to export=pte with target=arm.")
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
    job: Job,
    module: LightningModule,
    data: LightningDataModule,
    reference: Reference | None,
    steps: list[list[Call]],
    found: Results,
) -> None:
    path, chosen = _destination(job)
    log.info(f"Exporting {console.short_path(path)}")
    calls = [call for calls in steps for call in calls]
    network = module.get_submodule(calls[0].path)
    shapes = [[tensor.shape for tensor in tensors_in(call[1:])] for call in calls]
    # Some formats fix their input shapes, which a short last batch does not have.
    inputs = [call.inputs(module) for call, own in zip(calls, shapes, strict=True) if own == shapes[0]]
    options = job.settings["export_options"]
    verified = options["verify"] and bool(chosen.runtime)
    with mistakes_in(f"Writing {path.name}"):
        exported = write(network, path, inputs[0], format=chosen.name, **{**options, "verify": verified and inputs})

    found["files"]["export"] = str(path.relative_to(job.folder) if path.is_relative_to(job.folder) else path)
    for companion in exported.companions:
        found["files"][companion.suffix[1:]] = str(Path(found["files"]["export"]).with_name(companion.name))
    figures: dict[str, Any] = {"title": f"exported {chosen.name}", "size_bytes": exported.size}
    found["stages"]["exported"] = figures
    if exported.undelegated:
        found["notes"].append(f"Not delegated, so run on the CPU: {', '.join(exported.undelegated)}.")
    if exported.verification is not None:
        figures["relative_time"] = exported.verification.relative_time
        found["notes"].append(str(exported.verification))
    # An emulator takes seconds for each input.
    if isinstance(chosen, GraphFormat) and chosen.is_timed(job.precision):
        run = in_floats(load_runner(path, chosen.name), exported.inputs, exported.outputs)
        figures["title"] = re.sub(r" [\d.]+$", "", run.name)
        simulation = simulation_of(module)
        if simulation is not None and (reason := missing_kernels(simulation.config, simulation.plan)):
            found["notes"].append(reason)
        try:
            with mistakes_in(f"{path.name} is written, but could not be run on all the data"):
                figures |= _evaluate_file(job, module, data, reference, calls[0], run, torch.device("cpu"))
        except QatError as error:  # as when sequences have other lengths than the example's
            found["notes"].append(str(error))
    elif options["verify"] and not isinstance(chosen, GraphFormat) and isinstance(module, CausalLM):
        try:
            with mistakes_in(f"{path.name} is written, but transformers could not run it, so it is not verified"):
                device = job.evaluator().strategy.root_device
                figures |= _evaluate_file(job, module, data, reference, calls[0], read_weights(path, device), device)
        except QatError as error:
            return found["notes"].append(str(error))
        figures["title"] = f"{chosen.name} in transformers"
        own, trained = (score(found, stage, "val") or math.nan for stage in ("exported", "final"))
        if not math.isclose(own, trained, rel_tol=_TOLERANCE):
            raise QatError(f"transformers reads {path.name} with a val perplexity of {own:.4g}, not {trained:.4g}.")


def _evaluate_file(
    job: Job,
    module: LightningModule,
    data: LightningDataModule,
    reference: Reference | None,
    example: Call,
    run: Callable[..., Iterable[Tensor]],
    device: torch.device,
) -> dict[str, Any]:
    """Run the module's own evaluation steps, with the file in the place of its network."""
    with torch.no_grad():
        (template,) = replay(module, [example])

    def forward(*args: Any, **kwargs: Any) -> Any:
        outputs = iter(run(*tensors_in([args, kwargs])))
        return apply_to_collection(template, Tensor, lambda _: next(outputs))

    trainer = job.evaluator(accelerator="cpu", devices=1) if device.type == "cpu" else job.evaluator()
    with replaced(module.get_submodule(example.path), "forward", forward):
        scores = {split: evaluate(job, trainer, module, data, split) for split in splits_of(module, data)}
        return scores if reference is None else {**scores, "sqnr_db": reference.sqnr(module)}
