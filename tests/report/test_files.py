import csv
import json
import re
from collections import OrderedDict
from html.parser import HTMLParser

import pytest
import torch
from torch import nn

import qat
from tests.report.models import Residual, config, mlp, quantized, train, vectors

NAMES = ["<img src=x onerror=alert(1)>", "</script><b>{{ 7*7 }}", "=1+1", "@SUM(A1)", '-a,"b"\n\x1b[2J', "层"]


class Page(HTMLParser):
    def __init__(self, path):
        super().__init__()
        self.tags, self.attributes, self.text = [], set(), ""
        self.feed(path.read_text(encoding="utf-8"))

    def handle_starttag(self, tag, attributes):
        self.tags.append(tag)
        self.attributes |= set(attributes)

    def handle_data(self, data):
        self.text += data


def read_csv(path):
    with path.open(encoding="utf-8-sig", newline="") as file:
        return list(csv.DictReader(file))


@pytest.fixture(scope="module")
def report():
    torch.manual_seed(0)
    model = nn.Sequential(OrderedDict((name, nn.Linear(16, 16)) for name in NAMES))
    model.add_module("+norm", nn.LayerNorm(16))
    return qat.report(train(quantized(model, config("a8w2"), vectors()), range(3)), vectors())


def test_the_page_is_self_contained_and_names_stay_text(report, tmp_path):
    path = report.save(tmp_path / "new folder" / "Report.HTML")
    page = Page(path)
    assert all(f"{name}:linear" in page.text for name in NAMES) and "+norm.weight" in page.text
    assert "img" not in page.tags and page.tags.count("script") == 1
    assert not {name for name, _ in page.attributes} & {"src", "href", "onerror"}
    assert not re.search(r"url\(|@import|https?:", path.read_text(encoding="utf-8"))
    assert {("aria-label", "histogram"), ("aria-label", "range over training")} <= page.attributes
    assert report.findings and all(finding["message"] in page.text for finding in report.findings)


def test_the_csv_holds_every_row_and_no_formula(report, tmp_path):
    rows = read_csv(report.save(str(tmp_path / "report.csv")))
    names = [row["site"] for row in report.sites] + [row["name"] for row in report.floats]
    assert [row["site"] for row in rows] == [f"'{name}" if name[0] in "=+-@" else name for name in names]
    assert float(rows[0]["low"]) == report.sites[0]["low"] < 0
    assert {float(row["layer_sqnr"]) for row in rows[: len(report.sites)]} == {row["sqnr"] for row in report.layers}


def test_names_do_not_steer_the_terminal(report):
    assert all(line.isprintable() for line in str(report).split("\n")) and r"\n\x1b[2J" in str(report)


def test_rows_are_plain_data(report):
    data = [report.sites, report.floats, report.layers, report.findings]
    assert json.loads(json.dumps(data)) == data


def test_a_page_without_batches(tmp_path):
    page = Page(qat.report(quantized(mlp(), config(), vectors())).save(tmp_path / "report.html"))
    assert "fc2:linear" in page.text and "Nothing was measured" in page.text and "svg" not in page.tags


def test_paths_that_cannot_work(report, tmp_path):
    with pytest.raises(qat.QatError, match=r"\.html or \.csv"):
        report.save(tmp_path / "report.pdf")
    (tmp_path / "taken.html").mkdir()
    with pytest.raises(qat.QatError, match="Cannot write"):
        report.save(tmp_path / "taken.html")
    assert [path.name for path in tmp_path.iterdir()] == ["taken.html"]


@pytest.mark.slow
def test_a_thousand_sites(tmp_path):
    everywhere = config("a16w16", "placement=every_op")
    model = quantized(nn.Sequential(*(Residual(4) for _ in range(250))), everywhere, vectors(1, 16, 4))
    report = qat.report(model, vectors(1, 16, 4), sensitivity_passes=4)
    assert len({row["site"] for row in report.sites}) == 1000 and len(str(report).splitlines()) < 60
    assert len(read_csv(report.save(tmp_path / "report.csv"))) == len(report.sites)
    page = report.save(tmp_path / "report.html")
    assert "249:add" in page.read_text(encoding="utf-8") and page.stat().st_size < 2e6


def test_tables_and_plots_reach_wandb(report, tmp_path, monkeypatch):
    import wandb

    for name in ("CACHE", "CONFIG", "DATA"):
        monkeypatch.setenv(f"WANDB_{name}_DIR", str(tmp_path / name))
    with pytest.raises(qat.QatError, match="takes a run"):
        report.log_to_wandb(None)
    with wandb.init(dir=tmp_path, mode="offline", settings=wandb.Settings(console="off", x_disable_meta=True)) as run:
        report.log_to_wandb(run)
    wandb.teardown()
    files = {path.name.partition("_")[0]: path for path in tmp_path.glob("wandb/offline-run-*/files/media/*/report/*")}
    assert files.keys() == {"page", "findings", "sites", "floats", "layers", "sensitivity", "ranges"}
    table = json.loads(files["sites"].read_text(encoding="utf-8"))
    assert [dict(zip(table["columns"], values, strict=True)) for values in table["data"]] == report.sites
