#!/usr/bin/env python3
"""Holds train_gpt and generate against Hugging Face's transformers, on the published GPT-2.

    tools/check_pretrained.py book.txt

It needs torch and transformers, and downloads the model (550 MB), so ./run test leaves it out.
"""

import argparse
import json
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any

import torch
from huggingface_hub import snapshot_download
from transformers import AutoModelForCausalLM, AutoTokenizer

PROGRAMS = Path(__file__).resolve().parent.parent / "build/bin"
CONTEXT = 128
MIXED = (
    "Ça coûte 12,50 € à Zürich. 今日は、世界。 😀👩‍👩‍👧 I'm sure they'll say we'VE won't\n\n"
    "   three spaces,\ta tab\u00a0and\u3000more\u180e  \n ٣٤ ½ x² <|endoftext|> e\u0301 end  "
)


def run(*command: object) -> str:
    words = [str(word) for word in command]
    return subprocess.run(words, stdout=subprocess.PIPE, text=True, check=True).stdout


def generate(folder: str, prompt: str, tokens: int) -> list[int]:
    flags = ["--prompt", prompt, "--tokens", tokens, "--temperature", 0, "--ids"]
    return [int(word) for word in run(PROGRAMS / "generate", "--init", folder, *flags).split()]


def our_loss(launcher: list[object], folder: str, text: Path, *flags: object) -> float:
    with tempfile.NamedTemporaryFile("r") as log:
        data = ["--data", text, "--tokenizer", "gpt2", "--context", CONTEXT, "--sample", 0]
        run(*launcher, PROGRAMS / "train_gpt", "--init", folder, *data, *flags, "--log", log.name)
        return float(json.loads(log.readlines()[-1])["val_loss"])


def their_loss(folder: str, ids: list[int], fraction: float) -> float:
    held_out = torch.tensor(ids[int((1 - fraction) * len(ids)) :])
    model: Any = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
    with torch.no_grad():
        losses = [
            torch.nn.functional.cross_entropy(model(row[None, :-1]).logits[0], row[1:]).item()
            for row in held_out.unfold(0, CONTEXT + 1, CONTEXT)
        ]
    return float(sum(losses) / len(losses))


def check(claim: str, holds: bool) -> bool:
    print(f"{'ok' if holds else 'FAILED':7}{claim}", flush=True)
    return holds


def main() -> int:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("text", type=Path, help="UTF-8 text of 100 kB or more, to fine-tune on")
    parser.add_argument("--model", default="openai-community/gpt2")
    args = parser.parse_args()
    folder = snapshot_download(
        args.model,
        allow_patterns=["*.json", "merges.txt", "model.safetensors"],
        ignore_patterns="*/*",
    )
    tokenizer: Any = AutoTokenizer.from_pretrained(folder)
    model: Any = AutoModelForCausalLM.from_pretrained(folder)
    passed = check("token ids of mixed text", generate(folder, MIXED, 0) == tokenizer.encode(MIXED))

    prompt = "The café's owner didn't know that"
    greedy = model.generate(
        torch.tensor([tokenizer.encode(prompt)]), max_new_tokens=32, do_sample=False
    )
    passed &= check("32 greedy tokens", generate(folder, prompt, 32) == greedy[0].tolist())

    with tempfile.TemporaryDirectory() as scratch:
        mixed = Path(scratch) / "mixed.txt"
        mixed.write_text(MIXED * 4, encoding="utf-8")
        ours = our_loss([], folder, mixed, "--steps", 0, "--val-fraction", 1)
        theirs = their_loss(folder, tokenizer.encode(MIXED * 4), 1)
        passed &= check(f"loss on mixed text: {ours:.5f}, {theirs:.5f}", abs(ours - theirs) < 1e-3)

        ids = tokenizer.encode(args.text.read_text(encoding="utf-8-sig"), verbose=False)
        fraction = 10.5 * CONTEXT / len(ids)
        before = their_loss(folder, ids, fraction)
        layout = ["--strategy", "fsdp", "--precision", "bf16", "--recompute", "--export", scratch]
        schedule = ["--steps", 20, "--batch", 4, "--lr", 1e-4, "--min-lr", 1e-5, "--warmup", 2]
        launcher = [PROGRAMS / "shardgrad", "run", "--nproc_per_node=2"]
        ours = our_loss(launcher, folder, args.text, *layout, *schedule, "--val-fraction", fraction)
        passed &= check(f"fine-tuning lowers the loss: {before:.4f} to {ours:.4f}", ours < before)
        theirs = their_loss(scratch, ids, fraction)
        passed &= check(f"transformers on the export: {theirs:.5f}", abs(ours / theirs - 1) < 5e-3)
        ours = our_loss([], scratch, args.text, "--steps", 0, "--val-fraction", fraction)
        passed &= check(f"ours on it, in fp32 too: {ours:.5f}", abs(ours - theirs) < 1e-3)
        passed &= check(
            "the exported tokenizer",
            AutoTokenizer.from_pretrained(scratch).encode(MIXED) == tokenizer.encode(MIXED),
        )
    return 0 if passed else 1


if __name__ == "__main__":
    sys.exit(main())
