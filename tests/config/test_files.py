import pytest

from qat.config import get_config
from qat.errors import ConfigError

TEXT = """\
# Précision
base: a8w4
per_channel: false
activation:
  observer: moving_average
  scale_floor: 0.000001
weight:
  bits: 4
rules:
  - match: Head
    op: linear
    skip: true
"""


def load(tmp_path, content):
    path = tmp_path / "mine.yaml"
    path.write_bytes(content if isinstance(content, bytes) else content.encode())
    return get_config(path)


@pytest.mark.parametrize(
    "content",
    [
        TEXT.encode("utf-8-sig"),
        TEXT.encode("utf-16"),
        TEXT.encode("cp1252"),
        TEXT.replace("\n", "\r\n"),
        TEXT.replace("  ", "\u00a0\u00a0"),
        TEXT.upper().replace("HEAD", "Head"),
        TEXT.replace("_", "-"),
        TEXT.replace("bits: 4", 'bits: "4"').replace("false", "'No'"),
        TEXT.replace("0.000001", "1e-6"),
        f"---\n{TEXT}---\n",
    ],
    ids=["bom", "utf16", "ansi", "crlf", "nbsp", "upper", "hyphens", "quoted", "exponent", "markers"],
)
def test_files_as_people_save_them(tmp_path, content):
    config = load(tmp_path, content)
    assert config == load(tmp_path, TEXT)
    assert (config.weight.bits, config.weight.granularity, config.input_activation.scale_floor) == (4, "tensor", 1e-6)
    assert config.resolve("Head", "linear").weight is None


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "cp1252"])
@pytest.mark.parametrize("name", ["tête", "µ", "½€"])
def test_letters_beyond_ascii_keep_their_meaning(tmp_path, encoding, name):
    assert load(tmp_path, f"base: a8w8\ninclude: {name}".encode(encoding)).include == (name,)


def test_module_names_that_look_like_numbers_stay_text(tmp_path):
    assert load(tmp_path, "base: a8w8\ninclude: [1.10, 010, no]").include == ("1.10", "010", "no")


def test_anchors_and_merge_keys(tmp_path):
    config = load(tmp_path, "activation: &a {bits: 6}\nweight: {<<: *a, observer: mse}")
    assert (config.weight.bits, config.weight.observer) == (6, "mse")


ALIASES = "a0: &a0 [x, x, x, x, x, x, x, x, x]\n" + "".join(
    f"a{i}: &a{i} [{', '.join([f'*a{i - 1}'] * 9)}]\n" for i in range(1, 12)
)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("#" * (1 << 20) + "\nbase: a8w8", "larger than the limit of 1,048,576 bytes"),
        ("rules: " + "[" * 100_000, "deeper than the limit of 16"),
        (ALIASES, "limit of 100,000 values"),
        ("rules: &r [*r]", "deeper than the limit"),
        ("base: mine.yaml", "lead back to itself"),
        ("", "one mapping of keys"),
        ("base: a8w8\n---\nbase: a4w4", "one mapping of keys"),
        ("base: a8w8\nweight:\n\tbits: 4", "line 3.*spaces, not tabs"),
        ("base: a8w8\ninclude: *.conv", "line 2.*needs quotes"),
        ("base: a8w8\nbase: a4w4", "line 2.*'base' is given twice"),
        ("base: a8w8\nBase: a4w4", "'base' is given twice"),
        ("base: !!python/name:os.getcwd ''", "not valid YAML"),
        ("base: a8w8\nweight:\n  bits:", "weight.bits has no value"),
        ("```yaml\nbase: a8w8\n```", "came along from Markdown"),
        ("defaults: [a8w8]", "write 'base: a8w8'"),
        ("base: a8w8\nweight: {bits: '${oc.env:BITS}'}", "weight.bits must be a whole number"),
        (b"\x00\x01\x02", "not valid YAML"),
    ],
    ids=lambda value: repr(value[:24]),
)
def test_refused_files(tmp_path, content, message):
    with pytest.raises(ConfigError, match=message):
        load(tmp_path, content)
