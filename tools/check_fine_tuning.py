#!/usr/bin/env python3
"""Holds fine-tuning and generate against transformers and peft, on the published SmolLM2, and has
them load what we export of each family.

    tools/check_fine_tuning.py book.txt

It needs torch, transformers and peft, and downloads 270 MB, so ./run test leaves it out.
"""

import argparse
import json
import sys
import tempfile
from pathlib import Path
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from check_pretrained import MIXED, PROGRAMS, check, run
from huggingface_hub import snapshot_download
from peft import LoraConfig, PeftModel, get_peft_model
from tokenizers import Tokenizer
from transformers import AutoModelForCausalLM, AutoTokenizer

PROJECT = Path(__file__).resolve().parent.parent
CONVERSATIONS = PROJECT / "samples/conversations.jsonl"
FIXTURES = PROJECT / "tests/fixtures"
STEPS, BATCH, RATE = 10, 3, 3e-4


def load(folder: object, adapter: object = None) -> Any:
    model = AutoModelForCausalLM.from_pretrained(str(folder), dtype=torch.float32)
    return PeftModel.from_pretrained(model, str(adapter), is_trainable=True) if adapter else model


def train_gpt(*flags: object) -> list[dict[str, Any]]:
    with tempfile.NamedTemporaryFile("r") as log:
        run(PROGRAMS / "train_gpt", *flags, "--sample", 0, "--no-shuffle", "--log", log.name)
        return [json.loads(line) for line in log]


def agree(claim: str, ours: list[float], theirs: list[float]) -> bool:
    worst = max(abs(one / other - 1) for one, other in zip(ours, theirs, strict=True))
    return check(f"{claim}: within {worst:.1e}", worst < 1e-4)


def loss_on_text(model: Any, ids: list[int], context: int) -> float:
    rows = torch.tensor(ids).unfold(0, context + 1, context)
    with torch.no_grad():
        logits = model(rows[:, :-1]).logits.double()
    return float(F.cross_entropy(logits.flatten(0, 1), rows[:, 1:].flatten()))


def loss_on_answers(model: Any, tokenizer: Any, conversations: list[Any]) -> torch.Tensor:
    losses = []
    for messages in conversations:
        ids = torch.tensor(tokenizer.apply_chat_template(messages)["input_ids"])
        each = F.cross_entropy(model(ids[None, :-1]).logits[0], ids[1:], reduction="none")
        for turn, message in enumerate(messages):
            if message["role"] == "assistant":
                start = tokenizer.apply_chat_template(messages[:turn], add_generation_prompt=True)
                end = tokenizer.apply_chat_template(messages[: turn + 1])
                # The newline after the end mark is left out.
                losses.append(each[len(start["input_ids"]) - 1 : len(end["input_ids"]) - 2])
    return torch.cat(losses).mean()


def check_greedy(model: Any, ids: list[int], *flags: object) -> bool:
    theirs = model.generate(torch.tensor([ids]), max_new_tokens=48, do_sample=False)[0, len(ids) :]
    output = run(PROGRAMS / "generate", *flags, "--tokens", 48, "--temperature", 0, "--json")
    ours = json.loads(output.splitlines()[-1])["ids"]
    return check(f"{len(ours)} greedy tokens", ours == theirs.tolist())


def check_text(folder: str, text: str, scratch: Path) -> bool:
    tokenizer, model = AutoTokenizer.from_pretrained(folder), load(folder)
    book, tokens = scratch / "book.txt", scratch / "book.npy"
    book.write_text(text, encoding="utf-8")
    run(PROGRAMS / "tokenize", "--init", folder, "--data", book, "--out", tokens)
    # Not transformers' tokenizer: version 5 leaves out this file's rule for digits.
    ids = Tokenizer.from_file(f"{folder}/tokenizer.json").encode(text, add_special_tokens=False).ids
    passed = check(f"{len(ids)} ids", np.load(tokens).tolist() == ids)

    np.save(tokens, ids[:1025])
    flags = ["--data", tokens, "--context", 512, "--steps", 0, "--val-fraction", 1]
    ours = train_gpt("--init", folder, *flags)[-1]["val_loss"]
    passed &= agree(f"the loss {ours:.5f}", [ours], [loss_on_text(model, ids[:1025], 512)])
    prompt = "The café's owner didn't know that"
    return passed & check_greedy(
        model, tokenizer.encode(prompt), "--init", folder, "--prompt", prompt
    )


def check_lora(folder: str, scratch: Path) -> bool:
    tokenizer = AutoTokenizer.from_pretrained(folder)
    conversations = [json.loads(line)["messages"] for line in CONVERSATIONS.open()]
    split = int(0.9 * len(conversations))
    settings = LoraConfig(r=8, lora_alpha=16, target_modules="all-linear", task_type="CAUSAL_LM")
    model = get_peft_model(load(folder), settings)
    model.save_pretrained(scratch / "start")
    log = train_gpt(
        *("--init", folder, "--adapter", scratch / "start", "--strategy", "fsdp", "--ranks", 2),
        *("--data", CONVERSATIONS, "--data-format", "chat", "--context", 256, "--batch", BATCH),
        *("--steps", STEPS, "--warmup", 0, "--lr", RATE, "--min-lr", RATE),
        *("--export", scratch / "merged", "--export-adapter", scratch / "adapter"),
    )

    trained = [parameter for parameter in model.parameters() if parameter.requires_grad]
    optimizer = torch.optim.AdamW(trained, lr=RATE, betas=(0.9, 0.99), weight_decay=0.1)
    losses, norms = [], []
    for step in range(STEPS):
        optimizer.zero_grad()
        batch = [conversations[(step * BATCH + i) % split] for i in range(BATCH)]
        loss = loss_on_answers(model, tokenizer, batch)
        loss.backward()  # type: ignore[no-untyped-call, unused-ignore]
        losses.append(loss.item())
        norms.append(torch.nn.utils.clip_grad_norm_(trained, 1).item())
        optimizer.step()
    passed = agree("LoRA's losses", [line["loss"] for line in log[:-1]], losses)
    passed &= agree("its gradient norms", [line["grad_norm"] for line in log[:-1]], norms)

    adapted = load(folder, scratch / "adapter")
    tokenizer = AutoTokenizer.from_pretrained(scratch / "merged")
    for name, loaded in ("adapter", adapted), ("merged model", load(scratch / "merged")):
        theirs = loss_on_answers(loaded, tokenizer, conversations[split:]).item()
        passed &= agree(f"their loss with our {name}", [log[-1]["val_loss"]], [theirs])
    turn = [{"role": "user", "content": "What is shardgrad?"}]
    ids = tokenizer.apply_chat_template(turn, add_generation_prompt=True)["input_ids"]
    flags = ["--adapter", scratch / "adapter", "--chat", "--prompt", turn[0]["content"]]
    return passed & check_greedy(adapted, ids, "--init", folder, *flags)


def check_exports(scratch: Path) -> bool:
    """On the tests' small random models, since not every family has small published weights."""
    text = FIXTURES / "gpt2/text.txt"
    ids = list(text.read_bytes())
    held_out = ids[int(0.9 * len(ids)) :]
    training = ["--data", text, "--tokenizer", "bytes", "--context", 16, "--lr", 0.01]
    training += ["--steps", 5, "--warmup", 1, "--ranks", 4, "--tp", 2, "--strategy", "fsdp"]
    log = train_gpt(*training, "--arch", "llama", "--kv-heads", 2, "--export", scratch / "new")
    theirs = loss_on_text(load(scratch / "new"), held_out, 16)
    passed = agree("their loss with our new llama", [log[-1]["val_loss"]], [theirs])
    for name in "gpt2", "families/llama", "families/qwen2", "families/qwen3":
        base, merged, adapter = FIXTURES / name, scratch / name, scratch / f"{name}-adapter"
        outputs = ["--export", merged, "--export-adapter", adapter]
        ours = train_gpt(*training, "--init", base, "--lora-rank", 2, *outputs)[-1]["val_loss"]
        losses = [
            loss_on_text(model, held_out, 16) for model in (load(merged), load(base, adapter))
        ]
        passed &= agree(f"their loss with our {name}, merged and not", [ours, ours], losses)
    return passed


def main() -> int:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("text", type=Path, help="UTF-8 text of 10 kB or more")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    args = parser.parse_args()
    folder = snapshot_download(
        args.model, allow_patterns=["*.json", "model*.safetensors"], ignore_patterns="*/*"
    )
    with tempfile.TemporaryDirectory() as scratch:
        text = MIXED + args.text.read_text(encoding="utf-8-sig")
        passed = check_exports(Path(scratch))
        passed &= check_text(folder, text, Path(scratch))
        passed &= check_lora(folder, Path(scratch))
    return 0 if passed else 1


if __name__ == "__main__":
    sys.exit(main())
