"""Times one training step of the reference workloads in PyTorch and prints a JSON line.

    python torch_bench.py transformer --precision bf16 --compile
    torchrun --nproc-per-node 2 torch_bench.py transformer --strategy fsdp --threads 1

A step is zero_grad, forward, loss, backward and the optimizer, on fresh random batches.
The batch is per rank. PyTorch gets its fastest settings: fused Adam, fused attention, and
images with their channels last. Its BatchNorm does not communicate, where ours does.
"""

import argparse
import json
import os
import resource
import statistics
import time

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn


class EncoderBlock(nn.Module):
    """Post-norm, ReLU, unmasked attention."""

    def __init__(self, width: int, heads: int) -> None:
        super().__init__()
        self.attention = nn.MultiheadAttention(width, heads, batch_first=True)
        self.ffn = nn.Sequential(
            nn.Linear(width, 4 * width), nn.ReLU(), nn.Linear(4 * width, width)
        )
        self.norm1, self.norm2 = nn.LayerNorm(width), nn.LayerNorm(width)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        x = self.norm1(x + self.attention(x, x, x, need_weights=False)[0])
        return self.norm2(x + self.ffn(x))


class DecoderBlock(nn.Module):
    """Pre-norm, tanh GELU, causal attention, as in GPT-2."""

    def __init__(self, width: int, heads: int) -> None:
        super().__init__()
        self.heads = heads
        self.norm1, self.norm2 = nn.LayerNorm(width), nn.LayerNorm(width)
        self.qkv, self.out = nn.Linear(width, 3 * width), nn.Linear(width, width)
        self.up, self.down = nn.Linear(width, 4 * width), nn.Linear(4 * width, width)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        batch, length, _ = x.shape
        q, k, v = (
            self.qkv(self.norm1(x)).view(batch, length, 3, self.heads, -1).permute(2, 0, 3, 1, 4)
        )
        mixed = F.scaled_dot_product_attention(q, k, v, is_causal=True)
        x = x + self.out(mixed.transpose(1, 2).reshape(x.shape))
        return x + self.down(F.gelu(self.up(self.norm2(x)), approximate="tanh"))


class Encoder(nn.Module):
    def __init__(self, vocab: int, width: int, heads: int, layers: int) -> None:
        super().__init__()
        self.embedding = nn.Embedding(vocab, width)
        self.blocks = nn.Sequential(*(EncoderBlock(width, heads) for _ in range(layers)))
        self.head = nn.Linear(width, vocab)

    def forward(self, tokens: torch.Tensor) -> torch.Tensor:
        return self.head(self.blocks(self.embedding(tokens)))


class Gpt(nn.Module):
    def __init__(self, vocab: int, width: int, heads: int, layers: int, context: int) -> None:
        super().__init__()
        self.tokens, self.positions = nn.Embedding(vocab, width), nn.Embedding(context, width)
        self.blocks = nn.Sequential(*(DecoderBlock(width, heads) for _ in range(layers)))
        self.norm = nn.LayerNorm(width)
        for table in (self.tokens, self.positions):
            nn.init.normal_(table.weight, std=0.02)

    def forward(self, tokens: torch.Tensor) -> torch.Tensor:
        x = self.tokens(tokens) + self.positions(
            torch.arange(tokens.shape[1], device=tokens.device)
        )
        return F.linear(self.norm(self.blocks(x)), self.tokens.weight)


def mlp() -> nn.Module:
    return nn.Sequential(
        nn.Linear(784, 256), nn.ReLU(), nn.Linear(256, 256), nn.ReLU(), nn.Linear(256, 10)
    )


def cnn() -> nn.Module:
    def block(in_channels: int, channels: int) -> nn.Module:
        convolution = nn.Conv2d(in_channels, channels, 3, padding=1, bias=False)
        return nn.Sequential(convolution, nn.MaxPool2d(2), nn.BatchNorm2d(channels), nn.ReLU())

    layers = [nn.Unflatten(1, (1, 28, 28)), block(1, 16), block(16, 32), nn.Flatten()]
    model = nn.Sequential(*layers, nn.Linear(32 * 7 * 7, 64), nn.ReLU(), nn.Linear(64, 10))
    return model.to(memory_format=torch.channels_last)


# name: (model, batch shape, classes, timed steps)
WORKLOADS = {
    "mlp": (mlp, (32,), 10, 500),
    "cnn": (cnn, (64,), 10, 200),
    "gpt-tiny": (lambda: Gpt(256, 128, 4, 4, 64), (12, 64), 256, 40),
    "transformer": (lambda: Encoder(10000, 512, 8, 6), (8, 128), 10000, 6),
    "gpt2": (lambda: Gpt(50257, 768, 12, 12, 1024), (1, 1024), 50257, 3),
}


def distribute(model: nn.Module, strategy: str, bf16: bool, device: str) -> nn.Module:
    if strategy == "ddp":
        return nn.parallel.DistributedDataParallel(model, gradient_as_bucket_view=True)
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard

    mesh = init_device_mesh(device, (dist.get_world_size(),))
    policy = MixedPrecisionPolicy(torch.bfloat16, torch.float32) if bf16 else MixedPrecisionPolicy()
    for unit in [*getattr(model, "blocks", []), model]:
        fully_shard(unit, mesh=mesh, mp_policy=policy)
    return model


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("workload", choices=WORKLOADS)
    parser.add_argument("--precision", choices=["fp32", "bf16"], default="fp32")
    parser.add_argument("--strategy", choices=["single", "ddp", "fsdp"], default="single")
    parser.add_argument("--device", choices=["cpu", "cuda"], default="cpu")
    parser.add_argument("--threads", type=int, default=os.cpu_count())
    parser.add_argument("--batch", type=int)
    parser.add_argument("--steps", type=int)
    parser.add_argument("--compile", action="store_true")
    args = parser.parse_args()

    torch.set_num_threads(args.threads)
    torch.manual_seed(0)
    build, shape, classes, steps = WORKLOADS[args.workload]
    shape = (args.batch or shape[0], *shape[1:])
    bf16, cuda = args.precision == "bf16", args.device == "cuda"
    if cuda:
        torch.cuda.set_device(int(os.environ.get("LOCAL_RANK", 0)))
    model = build().to(args.device)
    parameters = sum(p.numel() for p in model.parameters())
    if args.strategy != "single":
        dist.init_process_group("nccl" if cuda else "gloo")
        model = distribute(model, args.strategy, bf16, args.device)
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-4, fused=True)

    def loss_of(inputs: torch.Tensor, targets: torch.Tensor) -> torch.Tensor:
        with torch.autocast(args.device, torch.bfloat16, enabled=bf16):
            return F.cross_entropy(model(inputs).view(-1, classes), targets.view(-1))

    forward = torch.compile(loss_of) if args.compile else loss_of
    warmup, seconds = max(2, steps // 10), []
    for _ in range(warmup + (args.steps or steps)):
        on_images = args.workload in ("mlp", "cnn")
        inputs = torch.randn(*shape, 784) if on_images else torch.randint(classes, shape)
        inputs, targets = inputs.to(args.device), torch.randint(classes, shape).to(args.device)
        start = time.perf_counter()
        optimizer.zero_grad()
        forward(inputs, targets).backward()
        optimizer.step()
        if cuda:
            torch.cuda.synchronize()
        seconds.append(time.perf_counter() - start)

    if not dist.is_initialized() or dist.get_rank() == 0:
        figures = {
            "parameters": parameters,
            "step_ms": round(1e3 * statistics.median(seconds[warmup:]), 3),
            "peak_rss_mb": resource.getrusage(resource.RUSAGE_SELF).ru_maxrss // 1024,
            "torch": torch.__version__,
        }
        print(json.dumps(vars(args) | figures))
    if dist.is_initialized():
        dist.destroy_process_group()


if __name__ == "__main__":
    main()
