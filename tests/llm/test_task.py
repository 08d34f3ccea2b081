import json
import math

import pytest
import torch
from lightning import Trainer
from transformers import AutoModelForCausalLM

import qat
from qat.cli import main
from qat.tasks.language import CausalLM
from qat.tasks.text import TextData
from tests.llm.tiny import counting_text, save_model, tokens


@pytest.fixture
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "corpus.txt").write_text(counting_text(200))
    return save_model(tmp_path / "tiny")


def transformers_perplexity(model, rows):
    with torch.no_grad():
        return math.exp(model.eval()(input_ids=rows, labels=rows).loss)


def test_perplexity_is_that_of_transformers_own_loss(folder):
    task, data = CausalLM(folder), TextData("corpus.txt", folder, sequence_length=10, batch_size=4)
    trainer = Trainer(accelerator="cpu", logger=False, enable_progress_bar=False)
    (scores,) = trainer.test(task, datamodule=data, verbose=False)
    assert scores["test/perplexity"] == pytest.approx(transformers_perplexity(task.network, data.sequences["test"]))


@pytest.mark.slow
@pytest.mark.parametrize(
    "arguments",
    [
        [],
        ["precision.methods.compensate=true"],
        ["precision=a8w4g32", "model.lora_rank=8", "model.gradient_checkpointing=true"],
    ],
)
def test_the_command_trains_and_writes_a_folder_with_the_reported_perplexity(folder, tmp_path, arguments):
    data = ["data.source=corpus.txt", "data.sequence_length=10"]
    short = ["float.lr=1e-2", "float.steps=25", "qat.steps=10", "precision.schedule.calibration_batches=1"]
    main(
        [
            "experiment=llm",
            f"model.name={folder}",
            "trainer.accelerator=cpu",
            *data,
            *short,
            *arguments,
            "hydra.run.dir=run",
        ]
    )
    results = json.loads((tmp_path / "run" / "results.json").read_text())
    text = TextData("corpus.txt", folder, sequence_length=10)
    text.setup()
    start, exported = (
        transformers_perplexity(AutoModelForCausalLM.from_pretrained(path), text.sequences["test"])
        for path in (folder, "run/model")
    )
    assert exported < start / 2
    assert exported == pytest.approx(results["stages"]["qat"]["test"]["perplexity"], rel=1e-5)
    assert exported == pytest.approx(results["stages"]["exported"]["test"]["perplexity"], rel=1e-5)


def test_mistakes_name_the_way_out(folder):
    with pytest.raises(qat.ConfigError, match=r"has 32 positions.*data\.sequence_length"):
        CausalLM(folder)(tokens().repeat(1, 3))
    with pytest.raises(qat.ConfigError, match="need a lora_rank"):
        CausalLM(folder, lora_layers=["*q_proj"])
    with pytest.raises(qat.ConfigError, match="is no folder"):
        CausalLM("./missing")


@pytest.mark.slow
def test_the_command_trains_on_distillation_alone(folder, tmp_path):
    """The text is easy to learn, so the perplexity stays the untrained model's only if no target is read."""
    data = ["data.source=corpus.txt", "data.sequence_length=10", "export=null", "hydra.run.dir=run"]
    short = ["float.epochs=0", "qat.steps=15", "qat.lr=3e-3", "precision.schedule.calibration_batches=1"]
    main(["experiment=llm", f"model.name={folder}", "distill_only=true", "trainer.accelerator=cpu", *data, *short])
    stages = json.loads((tmp_path / "run" / "results.json").read_text())["stages"]
    assert stages["qat"]["test"]["perplexity"] == pytest.approx(stages["float"]["test"]["perplexity"], rel=0.05)
    assert stages["qat"]["sqnr_db"] != stages["calibrated"]["sqnr_db"]
