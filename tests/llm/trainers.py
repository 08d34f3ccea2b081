"""Short runs of transformers' and TRL's trainers. As a script under torchrun, it trains with FSDP2 and resumes."""

import sys
from pathlib import Path

import torch
import transformers

import qat
from qat.integrations.transformers import QuantizationAwareTraining
from tests.llm.tiny import build, save_tokenizer

DATA = [{"input_ids": row, "labels": row} for row in torch.arange(16) + torch.arange(3, 43)[:, None]]
SETTINGS = {
    "max_steps": 6,
    "save_steps": 3,
    "logging_steps": 1,
    "per_device_train_batch_size": 4,
    "learning_rate": 1e-2,
    "report_to": [],
    "use_cpu": True,
    "bf16": False,
    "disable_tqdm": True,
}


def fresh():
    torch.manual_seed(0)
    return build()


def with_lora(**options):
    import peft

    return peft.get_peft_model(
        fresh(), peft.LoraConfig(r=4, target_modules="all-linear", task_type="CAUSAL_LM", **options)
    )


SLOWLY = {"learning_rate": 1e-5}  # a range follows the growth of a whole weight, but not of a sharded one
TAUGHT = ["methods.distill=1", "methods.distill_blocks=10", "methods.compensate=false"]
SHARDED = {
    "full": (fresh, "FULL_STATE_DICT"),
    "shards": (fresh, "SHARDED_STATE_DICT"),
    "lora": (with_lora, "FULL_STATE_DICT"),
}


def scales(model):
    return torch.cat([handle.scale.flatten().clone() for handle in qat.quantizers(model).values()])


def _callbacks(config):
    return [] if config is None else [QuantizationAwareTraining(config)]


def trainer(model, folder, config, data=DATA, **options):
    arguments = transformers.TrainingArguments(str(folder), **{**SETTINGS, **options})
    return transformers.Trainer(model, arguments, None, data, DATA[:4], callbacks=_callbacks(config))


def sft(model, folder, config, **given):
    import datasets
    import trl

    tokenizer = transformers.AutoTokenizer.from_pretrained(save_tokenizer(folder / "tokenizer"))
    data = datasets.Dataset.from_dict({"input_ids": [row["input_ids"].tolist() for row in DATA[:4]]})
    arguments = trl.SFTConfig(str(folder), **SETTINGS)
    return trl.SFTTrainer(
        model, arguments, None, data, processing_class=tokenizer, callbacks=_callbacks(config), **given
    )


def allow_fsdp_on_cpus():
    """Accelerate turns FSDP on only for accelerators, though all that follows runs on CPUs."""
    from accelerate import DistributedType
    from accelerate.state import AcceleratorState

    initialize = AcceleratorState.__init__

    def initialize_sharded(self, *args, fsdp_plugin=None, **kwargs):
        initialize(self, *args, fsdp_plugin=fsdp_plugin, **kwargs)
        if fsdp_plugin := fsdp_plugin or vars(self).get("fsdp_plugin"):
            self.distributed_type, self.fsdp_plugin = DistributedType.FSDP, fsdp_plugin

    AcceleratorState.__init__ = initialize_sharded


if __name__ == "__main__":
    allow_fsdp_on_cpus()
    folder = Path(sys.argv[1])
    for kind, (make, stored_as) in SHARDED.items():
        for name, start in (("whole", None), ("again", str(folder / kind / "whole" / "checkpoint-3"))):
            sharding = {"fsdp": True, "fsdp_config": {"version": 2, "state_dict_type": stored_as}}
            run = trainer(make(), folder / kind / name, "w4g32", DATA[:8], ddp_backend="gloo", **sharding, **SLOWLY)
            run.train(resume_from_checkpoint=start)
            assert all(isinstance(weight, torch.distributed.tensor.DTensor) for weight in run.model.parameters())
    for name, start in (("whole", None), ("again", str(folder / "taught" / "whole" / "checkpoint-3"))):
        taught, sharding = qat.get_config("w4g32", overrides=TAUGHT), {"fsdp": True, "fsdp_config": {"version": 2}}
        run = trainer(fresh(), folder / "taught" / name, taught, DATA[:8], ddp_backend="gloo", **sharding, **SLOWLY)
        run.train(resume_from_checkpoint=start)
    torch.distributed.destroy_process_group()
