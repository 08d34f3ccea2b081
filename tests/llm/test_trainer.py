"""The callback under transformers' Trainer and TRL's, with and without PEFT."""

import copy
import subprocess
import sys
from pathlib import Path

import pytest
import torch
import transformers

import qat
from qat.integrations.transformers import QuantizationAwareTraining
from tests.llm.tiny import build, calibrated, logits
from tests.llm.trainers import DATA, SHARDED, SLOWLY, fresh, scales, sft, trainer, with_lora

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("error::qat.QatWarning")]

THROUGHOUT = "schedule.compensate=null"
NEAREST = "methods.rounding=nearest"  # leaves the float weights as they are, whatever the batches
HEAD = {"base": "w4g32", "rules": [{"match": "lm_head", "weight": {"bits": 3, "group_size": 32, "learned": True}}]}


def config(*overrides, base="w4g32"):
    return qat.get_config(base, overrides=["schedule.calibration_batches=2", *overrides])


def assert_same(first, second):
    torch.testing.assert_close(dict(first.state_dict()), dict(second.state_dict()), rtol=0, atol=0)


def test_it_trains_as_a_plain_loop_does(tmp_path):
    model, twin = fresh(), fresh()
    learning = "methods.rounding=nearest"  # the scales of rounded weights have no gradient to compare
    options = {"optim": "sgd", "lr_scheduler_type": "constant", "max_grad_norm": 0, "learning_rate": 0.1}
    run = trainer(model, tmp_path, config(THROUGHOUT, "schedule.freeze_ranges=null", learning), DATA[:4], **options)
    run.train()

    batch = transformers.default_data_collator(DATA[:4])
    qat.calibrate(qat.prepare(twin, qat.get_config("w4g32", overrides=learning), batch), [batch]).train()
    optimizer, start = torch.optim.SGD(twin.parameters(), lr=0.1), scales(twin)
    for _ in range(6):
        optimizer.zero_grad()
        twin(**batch).loss.backward()
        optimizer.step()
        qat.step(twin)
    assert (scales(twin) / start - 1).abs().median() > 1e-3
    assert (scales(model) / scales(twin) - 1).abs().median() < 1e-5
    assert any(key.startswith("qat/") for key in run.state.log_history[0])


@pytest.mark.parametrize(
    ("make", "overrides", "stop"),
    [
        (fresh, [THROUGHOUT], 3),
        (fresh, ["schedule.compensate=4"], 3),
        (fresh, ["schedule.compensate=2"], 3),
        (fresh, [THROUGHOUT, "schedule.start=4"], 3),
        (with_lora, [], 3),
    ],
)
def test_a_resumed_run_ends_where_an_unbroken_one_does(tmp_path, make, overrides, stop):
    whole, resumed = make(), make()
    options = {"save_steps": stop, "gradient_accumulation_steps": 2}
    trainer(whole, tmp_path / "whole", config(*overrides), **options).train()
    again = trainer(resumed, tmp_path / "again", config(*overrides), **options)
    again.train(resume_from_checkpoint=str(tmp_path / "whole" / f"checkpoint-{stop}"))
    assert_same(whole, resumed)
    assert torch.equal(logits(qat.load(make(), tmp_path / "whole" / "checkpoint-6").eval()), logits(whole.eval()))


def test_another_precision_resumes_only_when_told_to(tmp_path):
    trainer(fresh(), tmp_path, config()).train()
    with pytest.raises(qat.QatError, match="quantized as w4g32, but this run is w3g32"):
        trainer(fresh(), tmp_path, "w3g32").train(resume_from_checkpoint=str(tmp_path / "checkpoint-3"))
    run = trainer(fresh(), tmp_path, None)
    run.add_callback(QuantizationAwareTraining(config(base="w3g32"), requantize=True, capture="auto"))
    run.train(resume_from_checkpoint=str(tmp_path / "checkpoint-3"))
    assert {handle.spec.bits for handle in qat.quantizers(run.model).values()} == {3}


def test_the_best_model_is_quantized_and_scores_what_was_logged(tmp_path):
    options = {"eval_strategy": "steps", "eval_steps": 2, "save_steps": 2, "load_best_model_at_end": True}
    run = trainer(fresh(), tmp_path, config("schedule.start=3", base="w3g32"), learning_rate=1e-5, **options)
    run.train()
    losses = [row["eval_loss"] for row in run.state.log_history if "eval_loss" in row]
    assert run.state.best_metric == min(losses[1:]) == run.evaluate()["eval_loss"]


def test_an_evaluation_before_training_is_quantized(tmp_path):
    loss = trainer(fresh(), tmp_path, config(NEAREST)).evaluate()["eval_loss"]
    expected = calibrated(fresh(), "w4g32", NEAREST)(**transformers.default_data_collator(DATA[:4])).loss
    assert loss == pytest.approx(expected.item(), rel=1e-5)


def test_calibration_alone_changes_no_weight(tmp_path):
    run = trainer(fresh(), tmp_path, config("mode=calibrate", NEAREST), weight_decay=0.1)
    run.train()
    assert torch.equal(logits(run.model.eval()), logits(calibrated(fresh(), "w4g32", NEAREST)))


def test_calibration_takes_nothing_from_a_stream_that_is_read_once(tmp_path):
    class Stream(torch.utils.data.IterableDataset):
        rows = iter(DATA)

        def __iter__(self):
            return self.rows

    with pytest.raises(qat.QatError, match=r"read only once.*calibration_data"):
        trainer(fresh(), tmp_path, config(), Stream()).train()


def test_the_model_stays_quantized_when_accelerate_takes_its_autocast_off(tmp_path):
    run = trainer(fresh(), tmp_path, config("methods.distill=0.5"), bf16=True)
    run.train()
    model = run.accelerator.unwrap_model(run.model, keep_fp32_wrapper=False)
    assert torch.equal(logits(model.eval()), logits(qat.load(fresh(), tmp_path / "checkpoint-6").eval()))


def test_a_trainer_without_the_callback_is_told_that_ranges_stood_still(tmp_path):
    model = calibrated(fresh(), "w4g32")
    with pytest.warns(qat.QatWarning, match=r"qat\.step"):
        trainer(model, tmp_path, None).train()
        qat.export(model, tmp_path / "packed", format="compressed-tensors")


@pytest.mark.parametrize("kind", ["llama", "mixtral"])
def test_load_takes_shards_and_tied_weights(tmp_path, kind):
    def make():
        return build(kind, tie_word_embeddings=True, num_key_value_heads=1)

    model = calibrated(make(), "w4g32")
    model.save_pretrained(tmp_path, max_shard_size="20KB")
    assert len(list(tmp_path.glob("*.safetensors"))) > 2
    loaded = qat.load(make(), tmp_path)
    assert torch.equal(logits(loaded.eval()), logits(model))
    assert loaded.lm_head.weight is loaded.model.embed_tokens.weight
    next(tmp_path.glob("*00002*.safetensors")).unlink()
    with pytest.raises(qat.QatError, match="names the shard"):
        qat.load(make(), tmp_path)


def test_shards_that_transformers_loads_one_by_one_bring_the_ranges(tmp_path):
    model, other = calibrated(build(), "w4g32"), calibrated(build(), "w4g32")
    model.save_pretrained(tmp_path, max_shard_size="5KB")
    transformers.trainer_utils.load_sharded_checkpoint(other, tmp_path, strict=False)
    assert torch.equal(logits(other), logits(model))


@pytest.mark.parametrize("options", [{}, {"lora_dropout": 0.1, "modules_to_save": ["lm_head"]}])
def test_lora_trains_the_model_that_merging_gives(tmp_path, options):
    model = with_lora(**options)
    trainer(model, tmp_path, config(), gradient_checkpointing=True).train()
    trained = logits(model.eval())
    assert not any("lora" in name for name in qat.quantizers(model))
    assert not torch.equal(trained, logits(calibrated(fresh(), "w4g32")))

    qat.export(model, tmp_path / "packed", format="compressed-tensors")
    assert torch.equal(logits(transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "packed")), trained)
    assert torch.equal(logits(qat.load(fresh(), tmp_path / "checkpoint-6").eval()), trained)
    assert torch.equal(logits(model.merge_and_unload()), trained)


def test_adapters_that_come_after_prepare_join_at_the_next_calibration():
    import peft

    model = calibrated(fresh(), "w4g32")
    model = peft.get_peft_model(model, peft.LoraConfig(target_modules="all-linear", init_lora_weights=False))
    adapted = logits(qat.calibrate(model, [{"input_ids": DATA[0]["input_ids"][None]}]).eval())
    assert torch.equal(logits(copy.deepcopy(model).merge_and_unload()), adapted)


def test_adapters_that_are_no_plain_lora_get_a_warning():
    with pytest.warns(qat.QatWarning, match="no plain LoRA"):
        qat.prepare(
            with_lora(use_dora=True),
            qat.get_config("w4g32", overrides=["weight.indivisible=channel"]),
            DATA[0]["input_ids"][None],
        )


def gradient(model, loss):
    """Of all that lies before the head."""
    trained = [p for name, p in model.named_parameters() if p.requires_grad and "lm_head" not in name]
    return torch.cat([part.flatten() for part in torch.autograd.grad(loss, trained)])


@pytest.mark.parametrize("make", [fresh, with_lora])
def test_a_loss_that_reads_the_heads_weight_gets_it_quantized_and_is_distilled_over_words(tmp_path, make):
    plain, distilled = (calibrated(make(), HEAD, NEAREST, f"methods.distill={share}").train() for share in (0, 1))
    batch = next(iter(sft(fresh(), tmp_path, None).get_train_dataloader()))
    batch["labels"][:, :5] = -100
    with qat.disabled(plain):
        teacher = plain(input_ids=batch["input_ids"]).logits[:, 4:-1].detach().softmax(-1)
    result = plain(input_ids=batch["input_ids"], labels=batch["labels"])
    expected = gradient(plain, result.loss)
    towards_teacher = gradient(
        plain, -(teacher * plain(input_ids=batch["input_ids"]).logits[:, 4:-1].log_softmax(-1)).sum()
    )

    ran = []
    plain.get_output_embeddings().register_forward_hook(lambda *_: ran.append(True))
    found, blended = (gradient(m, sft(m, tmp_path, None).compute_loss(m, dict(batch))) for m in (plain, distilled))
    assert not ran
    torch.testing.assert_close(found, expected)
    assert torch.cosine_similarity(blended * 2**0.5 - expected, towards_teacher, 0) > 0.9999


def test_a_teacher_of_the_users_reaches_a_loss_that_holds_no_logits(tmp_path):
    teacher, batch = fresh(), next(iter(sft(fresh(), tmp_path, None).get_train_dataloader()))
    own, taught = (calibrated(fresh(), HEAD, "methods.distill=1").train() for _ in range(2))
    qat.methods.set_teacher(taught, teacher)
    found = [gradient(m, sft(m, tmp_path, None).compute_loss(m, dict(batch))) for m in (own, taught)]
    torch.testing.assert_close(*found)


def test_the_callback_takes_a_teacher(tmp_path):
    teacher, calls = fresh(), []
    teacher.register_forward_hook(lambda module, *_: calls.append(module.training))
    run = trainer(fresh(), tmp_path, None, max_steps=2, save_steps=2)
    run.add_callback(QuantizationAwareTraining(config("methods.distill=1"), teacher=teacher.train()))
    run.train()
    assert calls == [False, False]
    with pytest.raises(qat.QatError, match="Give it again"):
        qat.load(fresh(), tmp_path / "checkpoint-2").train()(DATA[0]["input_ids"][None])


def test_distillation_leaves_out_the_tokens_that_the_loss_does():
    model = calibrated(fresh(), "w4g32", "methods.distill=1", "methods.distill_blocks=10").train()
    ids = DATA[0]["input_ids"][None]
    embedded = model.model.embed_tokens(ids).detach().requires_grad_()
    model(inputs_embeds=embedded, labels=ids.masked_fill(torch.arange(16) >= 8, -100)).loss.backward()
    assert embedded.grad.any(-1).tolist() == [[True] * 7 + [False] * 9]


@pytest.mark.parametrize("adapts", [False, True])
def test_sft_trainer_trains_and_hands_its_tokenizer_to_the_export(tmp_path, adapts):
    import peft

    adapters = peft.LoraConfig(r=4, target_modules="all-linear", task_type="CAUSAL_LM") if adapts else None
    run = sft(fresh(), tmp_path, config(base=HEAD), peft_config=adapters)
    run.train()
    losses = [row["loss"] for row in run.state.log_history if "loss" in row]
    assert losses[-1] < losses[0]
    assert torch.equal(logits(qat.load(fresh(), tmp_path / "checkpoint-6").eval()), logits(run.model.eval()))
    qat.export(run.model, tmp_path / "packed", format="compressed-tensors")
    assert transformers.AutoTokenizer.from_pretrained(tmp_path / "packed")("w1").input_ids == [5]


@pytest.mark.parametrize("library", ["fabric", "accelerate", "peft"])
def test_every_function_takes_a_wrapped_model(tmp_path, library):
    from accelerate import Accelerator
    from lightning import Fabric

    wrap = {"fabric": Fabric(accelerator="cpu").setup, "accelerate": Accelerator(cpu=True).prepare}.get(library)
    model, other = (wrap(fresh()) if wrap else with_lora() for _ in range(2))
    in_float, batch = logits(model.eval()), transformers.default_data_collator(DATA[:4])
    before = scales(calibrated(model, "w4g32", NEAREST))
    model.train()(**batch).loss.backward()
    qat.step(model)
    assert not torch.equal(scales(model), before)
    with qat.disabled(model.eval()):
        assert torch.equal(logits(model), in_float)
    assert "q_proj" in str(qat.report(model))
    qat.export(model, tmp_path / "packed", format="compressed-tensors")
    assert torch.equal(logits(qat.load(other, model.state_dict()).eval()), logits(model))
    qat.remove(model)
    assert torch.equal(logits(model), in_float)


def test_fsdp2_on_two_ranks_trains_and_resumes_as_one_process_does(tmp_path):
    script = Path(__file__).with_name("trainers.py")
    launch = [
        sys.executable,
        "-m",
        "torch.distributed.run",
        "--standalone",
        "--local-addr=127.0.0.1",
        "--nproc-per-node=2",
    ]
    done = subprocess.run([*launch, script, tmp_path], capture_output=True, text=True, timeout=280)
    assert done.returncode == 0, done.stderr[-5000:]
    for kind, (make, _) in SHARDED.items():
        whole, again = (qat.load(make(), tmp_path / kind / name / "checkpoint-6") for name in ("whole", "again"))
        assert_same(whole, again)
        alone = trainer(
            make(), tmp_path, config(THROUGHOUT, NEAREST), DATA[:8], per_device_train_batch_size=8, **SLOWLY
        )
        alone.train()
        assert (scales(whole) / scales(calibrated(make(), "w4g32", NEAREST)) - 1).abs().median() > 1e-3
        assert (scales(whole) / scales(alone.model) - 1).abs().median() < 1e-4, kind
    whole, again = (qat.load(fresh(), tmp_path / "taught" / name / "checkpoint-6") for name in ("whole", "again"))
    assert_same(whole, again)
    teacher = [tensor for key, tensor in whole.state_dict().items() if ".teacher_" in key]
    torch.testing.assert_close(teacher, list(fresh().parameters()))
