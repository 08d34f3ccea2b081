"""How much of what llama-quantize loses does a trained GGUF file win back, and does llama.cpp run it as simulated?

    python experiments/llama_cpp.py --float outputs/float --qat outputs/qat --text train.txt --test test.txt

The folders are runs of `qat-train experiment=llm target=llama_cpp export=gguf`, one with `precision=float`. Needs
llama.cpp's programs on the PATH.
"""

import argparse
import json
import math
import re
import subprocess
from collections.abc import Callable
from functools import partial
from pathlib import Path

import numpy as np
import torch
import torch.nn.functional as F
import transformers
import yaml

import qat
from qat.tasks.language import CausalLM

# Each is llama-quantize's type, and whether it gets an importance matrix. The first is the baseline.
RIVALS = (("Q4_0", False), ("Q4_0", True), ("Q4_K_M", False), ("Q4_K_M", True))


def llama(program: str, *arguments: object) -> str:
    command = [f"llama-{program}", *map(str, arguments)]
    done = subprocess.run(command, capture_output=True, stdin=subprocess.DEVNULL, text=True, errors="replace")
    if done.returncode:
        raise SystemExit(f"{' '.join(command)} failed:\n{done.stderr[-2000:]}")
    return done.stdout


def in_llama_cpp(file: Path, given: argparse.Namespace) -> np.ndarray:
    """The mean loss of each chunk. llama-perplexity prints that of all chunks so far."""
    options = "-c", given.context, "-b", given.context, "--chunks", given.chunks, "-t", given.threads
    printed = llama("perplexity", "-m", file, "-f", given.test, "--no-escape", *options)
    if ",\n" not in printed:
        raise SystemExit(f"llama-perplexity exited before it had printed every chunk of {file}. Run this again.")
    means = np.log([float(value) for value in re.findall(r"\[\d+\]([\d.]+),", printed)])
    return np.diff(means * np.arange(1, len(means) + 1), prepend=0)


@torch.no_grad()
def simulated(run: Path, given: argparse.Namespace) -> np.ndarray:
    """The same for the checkpoint. llama-perplexity scores the second half of each chunk."""
    name = yaml.safe_load((run / "config.yaml").read_text())["model"]["name"]
    task = qat.load(CausalLM(name), run / "checkpoints" / "last.ckpt").eval()
    tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    tokens = torch.tensor(tokenizer(given.test.read_text(encoding="utf-8"), verbose=False).input_ids)
    rows = tokens[: min(given.chunks, len(tokens) // given.context) * given.context].view(-1, given.context)
    if tokenizer("").input_ids:
        rows[:, 0] = tokenizer.bos_token_id
    half, losses = given.context // 2, []
    for batch in rows.split(8):
        logits = task.network(input_ids=batch, use_cache=False, logits_to_keep=half).logits
        losses += [F.cross_entropy(own[:-1], row[1 - half :]).item() for own, row in zip(logits, batch, strict=True)]
    return np.array(losses)


def speeds(files: list[Path], threads: int, rounds: int = 3) -> np.ndarray:
    """Tokens per second of each file, reading and writing. They take turns, and each one's best round counts."""
    options = [part for file in files for part in ("-m", file)] + ["-p", 128, "-n", 32, "-r", 1, "-t", threads]
    results = (json.loads(llama("bench", *options, "-o", "json")) for _ in range(rounds))
    return np.max([[row["avg_ts"] for row in rows] for rows in results], 0).reshape(-1, 2)


def won_back(ours: np.ndarray, in_float: np.ndarray, baseline: np.ndarray) -> str:
    """With its standard error, from resampling the chunks."""
    draws = np.random.default_rng(0).integers(len(ours), size=(1000, len(ours)))
    draws[0] = np.arange(len(ours))
    own, best, worst = (np.exp(losses[draws].mean(1)) for losses in (ours, in_float, baseline))
    shares = 100 * (worst - own) / (worst - best)
    return f"{shares[0]:.0f} ± {shares.std():.0f}%"


def kept(path: Path, measure: Callable[[], np.ndarray]) -> np.ndarray:
    if not path.exists():
        np.savetxt(path, measure())
    return np.loadtxt(path)


def rivals(given: argparse.Namespace) -> dict[str, Path]:
    source, matrix = given.float / "model.gguf", given.results / "imatrix.gguf"
    if not matrix.exists():
        options = "-c", given.context, "--chunks", given.calibration_chunks, "-t", given.threads, "--no-ppl"
        llama("imatrix", "-m", source, "-f", given.text, "-o", matrix, *options)
    files = {"float": source}
    for kind, is_weighted in RIVALS:
        name = f"`llama-quantize {kind}`" + (", with an importance matrix" if is_weighted else "")
        flags = ("--imatrix", matrix) if is_weighted else ()
        file = files[name] = given.results / f"{kind}{'-imatrix' * is_weighted}.gguf"
        if not file.exists():
            llama("quantize", *flags, source, file, kind, given.threads)
    return files


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--float", type=Path, required=True, help="the folder of the float run")
    parser.add_argument("--qat", type=Path, nargs="*", default=[], help="those of quantized runs")
    parser.add_argument("--text", type=Path, required=True, help="the training text, for the importance matrix")
    parser.add_argument("--test", type=Path, required=True, help="the text to measure on")
    parser.add_argument("--context", type=int, default=256)
    parser.add_argument("--chunks", type=int, default=64, help="of the test text")
    parser.add_argument("--calibration-chunks", type=int, default=64)
    parser.add_argument("--threads", type=int, default=1)
    parser.add_argument("--results", type=Path, default=Path("outputs/llama_cpp"), help="what is there is reused")
    given = parser.parse_args()
    torch.set_num_threads(given.threads)
    given.results.mkdir(parents=True, exist_ok=True)

    files = rivals(given) | {run.name: run / "model.gguf" for run in given.qat}
    losses = {
        name: kept(given.results / f"{file.parent.name}-{file.stem}.txt", partial(in_llama_cpp, file, given))
        for name, file in files.items()
    }
    for run in given.qat:
        expected = kept(given.results / f"{run.name}-simulated.txt", partial(simulated, run, given))
        gap = math.exp(losses[run.name].mean() - expected.mean()) - 1
        print(f"{run.name}: llama.cpp's perplexity differs from the simulation's by {gap:+.2%}.")
        options = "--jinja", "--single-turn", "--temp", 0, "-n", 40, "-t", given.threads
        print(llama("completion", "-m", files[run.name], "-p", "What is the capital of France?", *options), flush=True)

    in_float, baseline, *_ = losses.values()
    print("| file | MB | perplexity | won back | prompt, tokens/s | answer, tokens/s |\n|---|---|---|---|---|---|")
    for (name, file), rate in zip(files.items(), speeds(list(files.values()), given.threads), strict=True):
        figures = f"{file.stat().st_size / 1e6:.1f} | {math.exp(losses[name].mean()):.2f}"
        print(f"| {name} | {figures} | {won_back(losses[name], in_float, baseline)} | {rate[0]:.0f} | {rate[1]:.0f} |")


if __name__ == "__main__":
    main()
