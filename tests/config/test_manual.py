"""The manual's tables of keys are complete, and give the defaults that the code has."""

import dataclasses
import re
from pathlib import Path

import pytest
import yaml

from qat.config import Methods, Schedule, Spec, Target
from qat.config.quant_config import KEYS
from qat.config.target import SupportedGrid

ROOT = Path(__file__).parents[2]


def rows(page):
    lines = (ROOT / "docs" / page).read_text(encoding="utf-8").splitlines()
    return [[cell.strip() for cell in line.split("|")[1:-1]] for line in lines if line.startswith("| `")]


def keys_in(cell):
    return re.findall(r"`([\w.]+)`", cell)


def test_every_key_has_a_row_and_every_row_a_key():
    keys = {field.name for cls in (Spec, Schedule, Methods, Target) for field in dataclasses.fields(cls)} | set(KEYS)
    table = rows("configuration.md")
    assert {key for row in table for key in keys_in(row[0])} == keys | {
        "base",
        "bits",
        "dtype",
        "preset",
        "match",
        "op",
        "tensor",
        "skip",
    }
    (of_grids,) = (row[1] for row in table if row[1].startswith("Lists of grids"))
    assert set(keys_in(of_grids)) == {field.name for field in dataclasses.fields(SupportedGrid)}


@pytest.mark.parametrize("field", dataclasses.fields(Methods), ids=lambda field: field.name)
def test_the_methods_have_their_defaults(field):
    row = [row for row in rows("configuration.md") if field.name in keys_in(row[0])][-1]  # the schedule comes first
    shown = yaml.safe_load(f"[{row[1].replace('`', '')}]")
    value = shown[keys_in(row[0]).index(field.name) if len(shown) > 1 else 0]
    assert (tuple(value) if isinstance(value, list) else value) == field.default


def test_every_setting_and_option_of_the_command_has_a_row():
    table = rows("training.md")
    settings = yaml.safe_load((ROOT / "conf/config.yaml").read_text())
    del settings["defaults"], settings["hydra"]
    keys = set()
    for key, value in settings.items():
        keys |= {f"{key}.{inner}" for inner in value} if isinstance(value, dict) and value else {key}
    assert keys <= {key for row in table for key in keys_in(row[0])}
    for group in ("model", "data", "trainer", "logger", "experiment"):
        (row,) = (row for row in table if keys_in(row[0]) == [group])
        assert {file.stem for file in (ROOT / "conf" / group).glob("*.yaml")} == set(keys_in(row[1]))
