"""A report as one HTML page that needs no other file and no network."""

from __future__ import annotations

import base64
import hashlib
from importlib.resources import files

from qat.report import plots, text
from qat.report.contents import Contents


def render(contents: Contents) -> str:
    from jinja2 import Environment, StrictUndefined

    template, style, script = (
        files("qat.report").joinpath(f"page.{suffix}").read_text(encoding="utf-8") for suffix in ("html", "css", "js")
    )
    environment = Environment(autoescape=True, undefined=StrictUndefined, trim_blocks=True, lstrip_blocks=True)
    return environment.from_string(template).render(
        report=contents,
        plots=plots,
        text=text,
        style=style,
        script=script,
        # The page may run this script and nothing else, whatever a name holds.
        script_hash=base64.b64encode(hashlib.sha256(script.encode()).digest()).decode(),
    )
