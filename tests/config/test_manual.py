import dataclasses
import re
from pathlib import Path

from qat.config import Methods, Schedule, Spec, Target, get_config
from qat.config.quant_config import KEYS
from qat.config.target import SupportedGrid

PAGE = (Path(__file__).parents[2] / "docs" / "configuration.md").read_text()


def test_every_key_has_a_row():
    keys = {field.name for cls in (Spec, Schedule, Methods, Target, SupportedGrid) for field in dataclasses.fields(cls)}
    rows = " ".join(re.findall(r"^\| (`.*?) \|", PAGE, re.MULTILINE))
    assert [key for key in sorted(keys | set(KEYS)) if f"`{key}`" not in rows] == []


def test_the_examples_work(tmp_path):
    for name, text in zip(("mine", "tensors", "chip"), re.findall(r"```yaml\n(.*?)```", PAGE, re.DOTALL), strict=True):
        (tmp_path / f"{name}.yaml").write_text(text)
    assert get_config(tmp_path / "mine.yaml").resolve("network.fc", "linear").weight.bits == 8
    assert get_config("a8w8", target=tmp_path / "chip.yaml").resolve("", "sigmoid").output_activation.qmax == 255
    assert get_config(tmp_path / "tensors.yaml").rules[1].tensor == ("fc:linear.input",)
    exec(re.search(r"```python\n(.*?)```", PAGE, re.DOTALL)[1], {})
