"""Reads from a simulation what is quantized, on which grid, and what stays in float."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Literal

from qat.config.schema import BLOCK_SCALES
from qat.planning.plan import SitePlan
from qat.quantizers.ranges import Quantizer
from qat.quantizers.weights import WeightQuantizer
from qat.report.contents import FloatRow, SiteRow
from qat.simulation.core import Simulation
from qat.simulation.deployed import DeployedLayer, leaders
from qat.simulation.sites import UNPLANNED, Site

ROOT = "(model)"  # the layer of the ops in the model's own forward
_PER = {"tensor": "", "channel": " per channel", "token": " per token"}


def module_of(simulation: Simulation, site: SitePlan) -> str:
    return simulation.flow.nodes[site.node].path


def site_rows(simulation: Simulation) -> list[SiteRow]:
    rows = []
    for site, leader in zip(simulation.sites.all, leaders(simulation.plan), strict=True):
        if site.is_float:
            continue
        for tensor, quantizer, note in _tensors(simulation, site):
            row = SiteRow(
                site=site.name,
                layer=module_of(simulation, leader) or ROOT,
                op=site.plan.kind,
                tensor=tensor,
                quantizer=None,
                grid="float" if site.plan.fused_with is None else "fused",
                bits=None,
                low=None,
                high=None,
                scale=None,
                zero_point=None,
                sqnr=None,
                clipped=None,
                levels_used=None,
                levels=None,
                note=note,
            )
            if quantizer is not None:
                _add_grid(row, site, quantizer)
            rows.append(row)
    return rows


def _tensors(
    simulation: Simulation, site: Site
) -> Iterator[tuple[Literal["input", "weight", "output"], Quantizer | None, str]]:
    plan = site.plan
    for _, quantizer in site.inputs:
        yield "input", quantizer, ""
    if plan.kind == "rnn" and _has_float_state(simulation, plan):
        yield "input", None, "the initial state stays in float"
    for _, weight in site.weights:
        notes = [weight.name] if len(site.weights) > 1 else []
        notes += ["BatchNorm folded in"] * (weight.norm is not None) + ["int32 bias"] * (site.input_grid is not None)
        yield "weight", weight, ", ".join(notes)
    output = site.output if plan.keeps is None else simulation.quantizers[plan.keeps]
    if output is not None:
        yield "output", output, "" if output.name == site.name else f"on the grid of {output.name}"
    elif plan.fused_with is None:
        yield "output", None, _why_float(simulation, plan)
    elif not (site.inputs or site.weights):
        yield "output", None, f"quantized after {simulation.plan.sites[plan.fused_with].name}"


def _has_float_state(simulation: Simulation, plan: SitePlan) -> bool:
    """Whether a recurrent layer runs in float, or takes a packed sequence, beside which no state is quantized."""
    is_packed = simulation.flow.nodes[plan.node].operands[1].role == "other"
    return 1 not in plan.inputs and (plan.output is None or is_packed)


def _why_float(simulation: Simulation, plan: SitePlan) -> str:
    if simulation.config.resolve(module_of(simulation, plan), plan.kind).output_activation is None:
        return "the config gives it no quantizer"
    return "what reads it runs in float" if simulation.config.follows_runtime else "holds masked scores"


def _add_grid(row: SiteRow, site: Site, quantizer: Quantizer) -> None:
    row["quantizer"], row["grid"] = quantizer.name, _describe(quantizer)
    row["bits"], row["levels"] = quantizer.spec.bits, quantizer.format.levels
    if quantizer.table is None:
        return
    if not quantizer.ready:
        row["note"] = ", ".join(filter(None, ["no range yet", row["note"]]))
        return
    if isinstance(quantizer, WeightQuantizer):
        scale, offset = DeployedLayer.of(site, quantizer).grid()
    else:
        scale, offset = quantizer.parameters()
    low, high = quantizer.format.limits(scale, offset)
    row["low"], row["high"] = float(low.min()), float(high.max())
    if scale.numel() == 1:
        row["scale"], row["zero_point"] = float(scale), -int(offset)


def _describe(quantizer: Quantizer) -> str:
    spec = quantizer.spec
    whole = f"{'int' if spec.qmin else 'uint'}{spec.bits}"
    is_whole = quantizer.format.levels == 2**spec.bits and spec.qmin in (0, -spec.qmax - 1)
    per = _PER.get(spec.granularity, f" per {spec.group_size}")
    if isinstance(quantizer, WeightQuantizer):
        block = quantizer.block
        if block is None:
            per = " per tensor"
        elif block[quantizer.weight_plan.layout.input_axis] != spec.group_size:
            per = _PER["channel"]  # also where groups do not divide the layer
    source = ", dynamic" if spec.dynamic else ", fixed" if spec.scale is not None else ", learned" * spec.learned
    mapping = "affine" if spec.mapping == "affine" else "symmetric"
    if spec.format != "int":
        return f"{spec.format}{per}{f', {spec.scale_dtype} scales' * (spec.scale_dtype in BLOCK_SCALES)}{source}"
    return f"{whole if is_whole else f'[{spec.qmin}, {spec.qmax}]'} {mapping}{per}{source}"


def float_rows(simulation: Simulation, unplanned: dict[tuple[str, str, str], str]) -> list[FloatRow]:
    reasons = simulation.plan.float_parameters
    if not simulation.config.enabled:
        reasons = {name: "the precision is float" for name, _ in simulation.model.named_parameters()}
    return [
        *(FloatRow(name=name, kind=key[1], reason=UNPLANNED, intended=False) for key, name in unplanned.items()),
        *(
            FloatRow(name=site.name, kind=site.kind, reason=site.float_reason, intended=site.intended)
            for site in simulation.plan.sites
            if site.float_reason is not None
        ),
        *(FloatRow(name=name, kind="parameter", reason=reason, intended=True) for name, reason in reasons.items()),
    ]
