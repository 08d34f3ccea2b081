"""Sibling layers that a runtime runs as one, such as attention's three projections. They need one scheme."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable

from qat.config import Spec, Target
from qat.intercept.dataflow import Dataflow
from qat.planning.plan import Plan


def groups(paths: Iterable[str], target: Target) -> list[list[str]]:
    """Those of these modules that the target joins."""
    found = defaultdict(list)
    for path in paths:
        parent, _, name = path.rpartition(".")
        for names in target.joined:
            if name in names:
                found[parent, names].append(path)
    return list(found.values())


def problem(flow: Dataflow, plan: Plan, target: Target) -> str | None:
    """The first layers that the target joins, and that this plan quantizes in different ways."""
    schemes = {}
    for site in plan.sites if target.joined else ():
        if site.kind == "linear" and flow.nodes[site.node].in_eval:
            parts = [plan.quantizers[index].spec for index in (*site.weights.values(), *site.inputs.values())]
            schemes[flow.nodes[site.node].path] = " on ".join(map(_scheme, parts)) or "float"
    for paths in groups(schemes, target):
        if len({schemes[path] for path in paths}) > 1:
            listed = "; ".join(f"{path} is {schemes[path]}" for path in paths)
            return f"The target '{target.name}' runs these layers as one, on one scheme, but {listed}."
    return None


def _scheme(spec: Spec) -> str:
    mapping = "affine" if spec.mapping == "affine" else "symmetric"
    numbers = f"{spec.bits}-bit {mapping}" if spec.format == "int" else f"{spec.format} with {spec.scale_dtype} scales"
    return f"{numbers} per {spec.group_size or spec.granularity}"
