"""Names the first layer at which a file goes wrong, in any runtime: by exporting shorter and shorter models."""

from __future__ import annotations

import logging
import tempfile
import warnings
from bisect import bisect_left
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from pathlib import Path

from qat.errors import QatError
from qat.export.failures import BadFile
from qat.export.file_format import Request
from qat.intercept.recording import untouched
from qat.simulation.following import Following
from qat.simulation.injection import executing

log = logging.getLogger("qat")


def first_fault(request: Request, attempt: Callable[[Request], object]) -> str:
    """A sentence about the layer. `attempt` writes and checks a file, and raises `BadFile` if that is at fault."""
    flat, simulation = request.flat, request.simulation
    with untouched(flat, training=False), executing(simulation, partial(Following, simulation, flat.passed)):
        flat(*(tensor.clone() for tensor in flat.example))
    layers = flat.layers
    log.info(f"{request.path.name} is not right. Looking for the layer at fault, among {len(layers)}.")

    def fails(index: int) -> bool:
        flat.stop = index + 1
        try:
            with tempfile.TemporaryDirectory() as folder, warnings.catch_warnings(action="ignore"):
                attempt(replace(request, path=Path(folder) / request.path.name, integer_io=False))
        except QatError as error:  # others say that this part is no model to export, as when nothing is delegated
            return isinstance(error, BadFile)
        finally:
            flat.stop = None
        return False

    index = bisect_left(range(len(layers)), True, key=fails)
    if index == len(layers):
        return f"\nThe file is right up to its last layer, {layers[-1]}, so the fault lies after it." if layers else ""
    return f"\nThe first layer at fault is {layers[index]}. Spell it or its input otherwise, or skip it with a rule."
