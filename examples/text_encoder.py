"""A sentence encoder to ONNX Runtime, at 4 bits wherever its embeddings allow. It needs the extras llm and onnx.

python examples/text_encoder.py sentences.txt
"""

import argparse
from pathlib import Path

import torch
import torch.nn.functional as F
import transformers

import qat

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("sentences", type=Path, help="one on each line, of which 256 are read")
parser.add_argument("--model", default="sentence-transformers/all-MiniLM-L6-v2", help="a name on the Hub, or a folder")
parser.add_argument("--max-loss", type=float, default=0.02, help="of the cosine similarity with float's embeddings")
args = parser.parse_args()
lines = [line for line in args.sentences.read_text(encoding="utf-8-sig").splitlines() if line.strip()][:256]
if len(lines) < 64:
    parser.error(f"{args.sentences} holds {len(lines)} sentences, and this needs at least 64")


class Encoder(torch.nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.network = transformers.AutoModel.from_pretrained(args.model, add_pooling_layer=False)

    def forward(self, input_ids: torch.Tensor, attention_mask: torch.Tensor) -> torch.Tensor:
        tokens = self.network(input_ids, attention_mask).last_hidden_state
        return F.normalize((tokens * attention_mask[..., None]).sum(1))


tokenizer = transformers.AutoTokenizer.from_pretrained(args.model)
options = {"padding": True, "truncation": True, "return_token_type_ids": False, "return_tensors": "pt"}
held_out, *batches = (dict(tokenizer(lines[start : start + 32], **options)) for start in range(0, len(lines), 32))

model = Encoder().eval()
with torch.no_grad():
    in_float = model(**held_out)


def similarity(model: torch.nn.Module) -> float:
    return float(F.cosine_similarity(model(**held_out), in_float).mean())


start = qat.get_config("a8w4", overrides=["methods.rounding=nearest"])  # the default rounds better, and takes longer
found = qat.methods.search_precision(model, start, batches, metric=similarity, max_loss=args.max_loss, bits=[8])
print(found)
found.save("encoder.yaml")

qat.calibrate(qat.prepare(model, "encoder.yaml", batches[0]), batches)
axes = {"input_ids": [0, 1], "attention_mask": [0, 1]}
print(qat.export(model, "encoder.onnx", batches[0], dynamic_axes=axes))
(from_file,) = qat.export.load_runner("encoder.onnx")(*held_out.values())
print(f"The file's embeddings have a cosine similarity of {F.cosine_similarity(from_file, in_float).mean():.3f}.")
