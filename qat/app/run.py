"""One run from start to end: check, train, measure, report, export."""

import logging
import math
import os
import sys
import warnings
from functools import partial
from pathlib import Path
from typing import Any

from lightning import LightningDataModule, LightningModule
from omegaconf import OmegaConf

import qat
from qat.app import cache, console, exporting, preflight, results, searching
from qat.app.arguments import RECORD
from qat.app.calls import Call, replay
from qat.app.checkpoints import damage_in, keep_narrow_model, last_or_beside, pick_up, set_aside_leftovers
from qat.app.divergence import refuse_nan_weights
from qat.app.job import PHASES, Job, is_first_process, mistakes_in
from qat.app.loggers import Logs, open_logs
from qat.app.measuring import Reference, load_phase, measure
from qat.app.results import RESULTS, Results
from qat.app.scores import Headline
from qat.app.training import Training
from qat.backends import backend_name
from qat.config.files import write_yaml
from qat.errors import QatError, QatWarning
from qat.files import atomic_path, lack_of_room
from qat.simulation.core import simulation_of
from qat.tasks.image_folder import ImageFolder, UnlabelledImages

log = logging.getLogger(__name__)

_REPORT = "report.html"
_WIDTHS = "precision.yaml"


def run(job: Job) -> float | None:
    """Returns the validation metric of the final model, for sweepers."""
    console.configure(speaking=is_first_process())
    # `python train.py` finds a user's modules beside it, and `qat-train` should as well.
    if os.getcwd() not in sys.path:
        sys.path.append(os.getcwd())

    keep_narrow_model(job)
    data, module, headline, steps = preflight.try_model(job)
    lineage = cache.float_key(job, module, data)
    start = None
    if path := job.settings["ckpt_path"]:
        start = pick_up(job, last_or_beside(Path(path).expanduser()), module, lineage)
    if not (start and start.phase == "qat"):
        preflight.try_precision(job, module, steps[0])
    exporting.check(job, steps)
    if searches := searching.is_asked(job) and not (start and start.phase != "float"):
        searching.check(job, module, data)
    key = cache.job_key(job, lineage)

    earlier = _earlier_attempt(job, key)
    if earlier and (found := results.read_json(earlier / RESULTS)) and _take_over(job, earlier, found):
        _write_record(job, key)
        log.info(f"Skipped: this job is finished in {console.short_path(earlier)}")
        return results.score(found, "final", "val")
    if earlier and not start and (last := _checkpoint_of(earlier)):
        start = pick_up(job, last, module, lineage)
    refuse_nan_weights(module)
    del module

    if is_first_process():
        # A folder that is used again must not pass off the last run's results as this one's.
        (job.folder / RESULTS).unlink(missing_ok=True)
        set_aside_leftovers(job, start)
        _write_record(job, key)
    with open_logs(job) as logs:
        try:
            search = partial(searching.widened, job, data, headline, steps[0]) if searches else None
            if not Training(job, start.lineage if start else lineage, start, logs.by_phase, search).run(data):
                return None
            return results.score(_conclude(job, data, headline, steps, logs), "final", "val")
        except BaseException:
            if job.checkpoint("last").exists() and not job.sweep and not (job.folder / RESULTS).exists():
                log.info(f"To go on from the last checkpoint: qat-train from_run={console.short_path(job.folder)}")
            raise


def _earlier_attempt(job: Job, key: str) -> Path | None:
    """The folder in which an earlier sweep ran this very job."""
    pointer = cache.cache_path(job, f"job-{key}.json")
    folder = results.read_json(pointer).get("folder") if job.sweep and pointer else None
    return Path(folder) if folder and results.read_json(Path(folder, RECORD)).get("key") == key else None


def _checkpoint_of(earlier: Path) -> Path | None:
    path = last_or_beside(earlier / "checkpoints" / "last.ckpt")
    if (damage := damage_in(path)) and path.exists():
        warnings.warn(f"Starting this job over, since it has no whole checkpoint: {damage}", QatWarning, stacklevel=2)
    return None if damage else path


def _take_over(job: Job, earlier: Path, found: Results) -> bool:
    """Link a finished job's files into this job's folder, if they are all there."""
    if not found["complete"] or not all((earlier / file).exists() for file in found["files"].values()):
        return False
    if damage_in(earlier / found["files"]["checkpoint"]):
        return False
    own = (".hydra", RECORD, "train.log")
    for file in [path.relative_to(earlier) for path in earlier.rglob("*") if path.is_file()]:
        if file.parts[0] not in own and file.parts[0] != "wandb" and is_first_process():
            cache.link(earlier / file, job.folder / file)
    return True


def _write_record(job: Job, key: str) -> None:
    if not is_first_process():
        return
    arguments = [argument for argument in job.arguments if not argument.startswith("from_run=")]
    record = {"arguments": arguments, "seed": job.settings["seed"], "versions": cache.versions(), "key": key}
    results.write_json(job.folder / RECORD, record)
    resolved = {key: value for key, value in job.settings.items() if key != "target"}
    with atomic_path(job.folder / "config.yaml") as scratch:
        OmegaConf.save({**resolved, "precision": job.precision.to_dict()}, scratch)
    if job.sweep and (pointer := cache.cache_path(job, f"job-{key}.json")):
        results.write_json(pointer, {"folder": str(job.folder)})


def _conclude(job: Job, data: LightningDataModule, headline: Headline, steps: list[list[Call]], logs: Logs) -> Results:
    log.info("Measuring")
    stages: dict[str, Any] = {}
    if not isinstance(data, UnlabelledImages) and (teacher := job.teacher(data)) is not None:
        stages["teacher"] = {"title": "teacher", **measure(job, teacher, data)}
    reference = None  # a run that has taken over no float checkpoint has nothing to compare with
    for phase in _finished_phases(job):
        module = load_phase(job, data, phase)
        stages[phase] = measure(job, module, data)
        if phase == "float":
            reference = Reference(module, steps)
        elif reference is not None:
            stages[phase]["sqnr_db"] = reference.sqnr(module)
    _refuse_nan_metric(job, phase, stages[phase], headline)
    device = job.evaluator().strategy.root_device
    found: Results = {
        "precision": job.precision.name,
        "target": job.precision.target.name,
        "seed": job.settings["seed"],
        "backend": backend_name(device),
        "device": device.type,
        "metric": vars(headline),
        "stages": stages,
        "final": phase,
        "files": {"results": RESULTS, "checkpoint": str(job.checkpoint(phase).relative_to(job.folder))},
        "notes": [],
        "complete": False,
    }
    if isinstance(data, ImageFolder) and data.num_classes:
        found["classes"] = data.classes  # without them, nobody could read the exported model's outputs
    simulation = simulation_of(module)
    if simulation and (searching.is_asked(job) or job.precision.methods.average_bits is not None):
        write_yaml(job.folder / _WIDTHS, (job.precision if searching.is_asked(job) else simulation.config).to_dict())
        found["files"]["precision"] = _WIDTHS
    # Written before and after the two steps that can still fail.
    results.write_json(job.folder / RESULTS, found)
    try:
        _report(job, module, steps, found, logs)
        found["complete"] = exporting.export(job, module, data, reference, steps, found) and "report" in found["files"]
    finally:
        results.write_json(job.folder / RESULTS, found)
        logs.log_results(found)
        log.info(results.describe(found, job.folder))
    return found


def _refuse_nan_metric(job: Job, phase: str, figures: dict[str, Any], headline: Headline) -> None:
    """Weights can be finite, and yet so large that the outputs are not."""
    for split in ("val", "test"):
        if math.isnan(figures.get(split, {}).get(headline.name, 0)):
            raise QatError(
                f"The {split} {headline.name} of {console.short_path(job.checkpoint(phase))} is NaN. Either training "
                f"diverged in its last steps, or the {split} data holds NaN. metric.name= chooses another metric."
            )


def _finished_phases(job: Job) -> list[str]:
    phases = [phase for phase in job.phases if job.checkpoint(phase).exists()]
    # A finished checkpoint is measured even if the command asks for no training.
    return phases or [phase for phase in PHASES if job.checkpoint(phase).exists()]


def _report(job: Job, module: LightningModule, steps: list[list[Call]], found: Results, logs: Logs) -> None:
    log.info("Writing the report")
    forward = partial(replay, module)
    if not simulation_of(module):
        qat.prepare(module, "float", steps[0], forward=forward)  # the report and the export need its dataflow
    try:
        with mistakes_in("Writing the report"):
            report = qat.report(module, steps, forward=forward)
            report.save(job.folder / _REPORT)
    except QatError as error:  # no reason to lose the export too
        if lack_of_room(error):
            raise
        found["notes"].append(f"No report. {error}")
        return
    found["files"]["report"] = _REPORT
    if report.findings:
        log.info(f"\n{report.summary()}")
    if logs.wandb_run is not None:
        report.log_to_wandb(logs.wandb_run)
