"""A language model to a 4-bit GGUF file for llama.cpp, under transformers' Trainer. It needs the extra llm.

python examples/language_model.py corpus.txt
llama-completion -m model.gguf -p "The capital of France"
"""

import argparse
from pathlib import Path

import torch
import transformers

import qat
from qat.integrations.transformers import QuantizationAwareTraining

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("corpus", type=Path, help="plain text")
parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct", help="a name on the Hub, or a folder")
parser.add_argument("--length", type=int, default=256, help="of a sequence, in tokens")
parser.add_argument("--steps", type=int, default=100)
args = parser.parse_args()

model = transformers.AutoModelForCausalLM.from_pretrained(args.model, dtype="float32")
tokenizer = transformers.AutoTokenizer.from_pretrained(args.model)
tokens = torch.tensor(tokenizer(args.corpus.read_text(encoding="utf-8-sig"), verbose=False)["input_ids"])
if len(tokens) < 8 * args.length:
    parser.error(f"{args.corpus} holds {len(tokens)} tokens, and this needs at least {8 * args.length}")
rows = [{"input_ids": row, "labels": row} for row in tokens.unfold(0, args.length, args.length)]
held_out, training = transformers.default_data_collator(rows[:4]), rows[4:]


@torch.no_grad()
def perplexity() -> float:
    return float(model.eval()(**{key: value.to(model.device) for key, value in held_out.items()}).loss.exp())


in_float = perplexity()
config = qat.get_config("w4g32", target="llama_cpp", overrides=["methods.distill=1"])
settings = transformers.TrainingArguments(
    max_steps=args.steps, per_device_train_batch_size=4, learning_rate=2e-5, save_strategy="no", report_to=[]
)
callback = QuantizationAwareTraining(config)
transformers.Trainer(model, settings, train_dataset=training, callbacks=[callback]).train()

print(qat.export(model, "model.gguf"))
print(f"Held-out perplexity: {in_float:.2f} in float, and {perplexity():.2f} at 4 bits, after training on this text.")
