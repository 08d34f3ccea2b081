"""The LightningModule that fine-tunes a causal language model from transformers."""

import math
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from types import ModuleType
from typing import Any

import torch
import torch.nn.functional as F
from lightning import LightningModule
from lightning.pytorch.utilities.types import OptimizerLRScheduler
from torch import Tensor
from torchmetrics.text import Perplexity

from qat.errors import ConfigError
from qat.methods import distillation_loss
from qat.tasks.lora import add_lora

_WARM_UP = 0.05  # of the steps
NO_TARGET = -100

Batch = Tensor | Mapping[str, Tensor]  # token ids, or `input_ids` with their `labels`


def import_extra(name: str) -> ModuleType:
    try:
        return __import__(name)
    except ModuleNotFoundError as error:
        raise ConfigError(f"Language models need {error.name}: pip install 'lightning-qat[llm]'") from None


def pretrained_name(name: str | Path) -> str:
    """A name on the Hugging Face Hub, or a folder."""
    path = Path(name).expanduser()
    if not path.is_dir() and (path.is_absolute() or str(name).startswith(".")):
        raise ConfigError(f"{name} is no folder. Give a folder written by save_pretrained, or a name on the Hub.")
    return str(path) if path.is_dir() else str(name)


def read_weights(path: Path, device: torch.device) -> Callable[[Tensor], list[Tensor]]:
    """From token ids to logits, by a compressed-tensors folder or a GGUF file as transformers reads it."""
    # transformers looks for a bare name in the working folder first.
    source = {"gguf_file": str(path.absolute())} if path.is_file() else {}
    load = import_extra("transformers").AutoModelForCausalLM.from_pretrained
    network = load(path.parent if source else path, dtype="float32", **source).to(device).eval()

    @torch.inference_mode(False)  # it unpacks its weights in the first call
    @torch.no_grad()
    def run(input_ids: Tensor) -> list[Tensor]:
        return [network(input_ids=input_ids.to(device), use_cache=False).logits]

    return run


class CausalLM(LightningModule):
    """Next-token cross-entropy on batches of token ids, with AdamW, a short warm-up and a cosine decay to zero.

    Args:
        name: A model on the Hugging Face Hub, or a folder.
        lora_rank: Above 0, adapters of this rank are the only trained weights. See `add_lora` for the next two.
        options: Further arguments of `from_pretrained`, such as `attn_implementation` or a dropout rate.
    """

    def __init__(
        self,
        name: str,
        lr: float = 1e-4,
        weight_decay: float = 0.0,
        lora_rank: int = 0,
        lora_alpha: float | None = None,
        lora_layers: Sequence[str] | str = (),
        gradient_checkpointing: bool = False,
        options: Mapping[str, Any] | None = None,
    ) -> None:
        super().__init__()
        self.lr = lr
        self.weight_decay = weight_decay
        # Most checkpoints are stored in bfloat16, which would round an optimizer's small steps away.
        options = {"dtype": "float32", **(options or {})}
        transformers = import_extra("transformers")
        self.network = transformers.AutoModelForCausalLM.from_pretrained(pretrained_name(name), **options).train()
        if getattr(self.network.config, "quantization_config", None):
            raise ConfigError(f"{name} is already quantized. Start from the float model that it was made from.")
        if lora_rank:
            add_lora(self.network, lora_rank, alpha=lora_alpha, layers=lora_layers)
        elif lora_alpha is not None or lora_layers:
            raise ConfigError("lora_alpha and lora_layers need a lora_rank above 0.")
        if gradient_checkpointing:
            # transformers renamed the method during version 5.
            enable = getattr(self.network, "activation_checkpointing_enable", None)
            (enable or self.network.gradient_checkpointing_enable)({"use_reentrant": False})
        self.positions = getattr(self.network.config.get_text_config(), "max_position_embeddings", None) or 0
        self.val_perplexity = Perplexity(ignore_index=NO_TARGET)
        self.test_perplexity = Perplexity(ignore_index=NO_TARGET)
        self._distils = False

    def distil_only(self) -> None:
        """Train on the distillation loss, in eval mode unless checkpointing needs training mode."""
        self._distils = True
        self.network.train(self.network.is_gradient_checkpointing)

    def forward(self, input_ids: Tensor) -> Tensor:
        if 0 < self.positions < input_ids.shape[-1]:
            raise ConfigError(
                f"The model has {self.positions} positions, and a sequence has {input_ids.shape[-1]} tokens. "
                "Lower data.sequence_length."
            )
        return self.network(input_ids=input_ids, use_cache=False).logits

    def _split(self, batch: Batch) -> tuple[Tensor, Tensor]:
        input_ids, labels = (batch, batch) if isinstance(batch, Tensor) else (batch["input_ids"], batch["labels"])
        # Shifting the targets rather than the logits saves a copy of the step's largest tensor.
        return input_ids, F.pad(labels[:, 1:], (0, 1), value=NO_TARGET)

    def training_step(self, batch: Batch) -> Tensor:
        input_ids, targets = self._split(batch)
        if self._distils:
            loss = distillation_loss(self, input_ids, mask=targets != NO_TARGET)
        else:
            loss = F.cross_entropy(self(input_ids).float().flatten(0, 1), targets.flatten(), ignore_index=NO_TARGET)
        self.log("train/loss", loss, prog_bar=True)
        return loss

    def validation_step(self, batch: Batch) -> None:
        self._evaluate(batch, "val", self.val_perplexity)

    def test_step(self, batch: Batch) -> None:
        self._evaluate(batch, "test", self.test_perplexity)

    def _evaluate(self, batch: Batch, split: str, perplexity: Perplexity) -> None:
        input_ids, targets = self._split(batch)
        perplexity.update(self(input_ids).float(), targets)
        self.log(f"{split}/perplexity", perplexity, prog_bar=True, batch_size=len(targets))

    def configure_optimizers(self) -> OptimizerLRScheduler:
        trained = [parameter for parameter in self.parameters() if parameter.requires_grad]
        optimizer = torch.optim.AdamW(trained, lr=self.lr, weight_decay=self.weight_decay)
        steps = max(1, self.trainer.estimated_stepping_batches)
        warm_up = max(1.0, _WARM_UP * steps)

        def share(step: int) -> float:
            return min(1.0, (step + 1) / warm_up) * (1 + math.cos(math.pi * step / steps)) / 2

        schedule = torch.optim.lr_scheduler.LambdaLR(optimizer, share)
        return {"optimizer": optimizer, "lr_scheduler": {"scheduler": schedule, "interval": "step"}}
