#!/usr/bin/env python3
"""Measures this CPU's limits, runs bench and torch_bench.py in turns, and prints ratios.

    ./run bench --python ENV/bin/python
    ./run bench --python ENV/bin/python --ranks 2 --strategy ddp fsdp -- transformer

PyTorch's figure is the best of every interpreter given, eager and (with --compile) compiled.
It gets tcmalloc where that is installed, which makes it faster.
"""

import argparse
import ctypes.util
import importlib.util
import itertools
import json
import os
import statistics
import subprocess
import sys
from pathlib import Path
from typing import Any

TOOLS = Path(__file__).resolve().parent
PROGRAMS = TOOLS.parent / "build/bin"
# Of the matrix products in a step.
GFLOP = {"mlp": 0.039, "cnn": 0.41, "gpt-tiny": 3.9, "transformer": 152, "gpt2": 817}


def torch_environment() -> dict[str, str]:
    environment = {key: value for key, value in os.environ.items() if "OPENBLAS_" not in key}
    if tcmalloc := ctypes.util.find_library("tcmalloc_minimal"):
        environment["LD_PRELOAD"] = tcmalloc
    return environment | {"GLOO_SOCKET_IFNAME": "lo"}


def output_of(command: list[str], environment: dict[str, str] | None = None) -> str:
    return subprocess.run(
        command, env=environment, stdout=subprocess.PIPE, text=True, check=True
    ).stdout


def measure(command: list[str], environment: dict[str, str] | None = None) -> Any:
    return json.loads(output_of(command, environment).splitlines()[-1])


def machine_limits(threads: int) -> dict[str, float]:
    flags = ["--benchmark_filter=small_op", "--benchmark_format=json"]
    environment = os.environ | {"OMP_NUM_THREADS": str(threads)}
    report = json.loads(output_of([str(PROGRAMS / "bench_kernels"), *flags], environment))
    limits = {
        key: float(report["context"][key]) / 1e9
        for key in ("fp32_flops", "bf16_flops", "bytes_per_second")
    }
    print(
        f"peak: {limits['fp32_flops']:.0f} GFLOP/s in fp32, {limits['bf16_flops']:.0f} in bf16; "
        f"memory: {limits['bytes_per_second']:.0f} GB/s; "
        f"a small op with its backward: {report['benchmarks'][0]['real_time']:.0f} ns\n"
    )
    return limits


def compare(
    workload: str, precision: str, strategy: str, peak: float, args: argparse.Namespace
) -> str:
    flags = [
        workload,
        "--precision",
        precision,
        "--strategy",
        strategy,
        "--threads",
        str(max(args.threads // args.ranks, 1)),
    ]
    launcher = [str(PROGRAMS / "shardgrad"), "run", f"--nproc_per_node={args.ranks}"]
    start = launcher if args.ranks > 1 else []
    modes: list[list[str]] = [[], ["--compile"]] if args.compile else [[]]
    peers = [[py, str(TOOLS / "torch_bench.py"), *mode] for py in args.python for mode in modes]
    ours: list[Any] = []
    theirs: list[list[Any]] = [[] for _ in peers]
    for _ in range(args.rounds):
        ours.append(measure([*start, str(PROGRAMS / "bench"), *flags]))
        for runs, peer in zip(theirs, peers, strict=True):
            runs.append(measure([*start, *peer, *flags], torch_environment()))

    def step_ms(runs: list[Any]) -> float:
        return float(statistics.median(run["step_ms"] for run in runs))

    mine = step_ms(ours)
    share = f"{1e3 * GFLOP[workload] * args.ranks / mine / peak:.0%}" if peak else "-"
    row = f"| `{workload}` {precision} {strategy} | {mine:.2f} | {share} | {ours[0]['peak_rss_mb']}"
    if not peers:
        return row + " | - | - | - |"
    best = min(theirs, key=step_ms)
    if ours[0]["parameters"] != best[0]["parameters"]:
        raise SystemExit(f"{workload}: the two models differ in their number of parameters")
    return f"{row} | {step_ms(best):.2f} | {best[0]['peak_rss_mb']} | {step_ms(best) / mine:.2f} |"


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("workloads", nargs="*", help=f"by default {', '.join(GFLOP)}")
    parser.add_argument("--python", action="append", default=[], help="one that has PyTorch")
    parser.add_argument(
        "--precision", nargs="+", choices=["fp32", "bf16"], default=["fp32", "bf16"]
    )
    parser.add_argument("--strategy", nargs="+", choices=["ddp", "fsdp"], default=["ddp", "fsdp"])
    parser.add_argument("--ranks", type=int, default=1, help="processes, over Gloo")
    parser.add_argument("--threads", type=int, default=len(os.sched_getaffinity(0)), help="in all")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--compile", action="store_true")
    args = parser.parse_args()
    if unknown := set(args.workloads) - set(GFLOP):
        parser.error(f"there is no workload {unknown.pop()}")
    if not args.python and importlib.util.find_spec("torch"):
        args.python = [sys.executable]
    if not args.python:
        print("No PyTorch here, so only our side runs. Give --python one that has it.")

    limits = machine_limits(args.threads)
    print("| workload | ms per step | of peak | MiB | PyTorch's ms | its MiB | speed-up |")
    print("|---|---|---|---|---|---|---|")
    strategies = args.strategy if args.ranks > 1 else ["single"]
    for precision, workload, strategy in itertools.product(
        args.precision, args.workloads or GFLOP, strategies
    ):
        print(
            compare(workload, precision, strategy, limits[f"{precision}_flops"], args), flush=True
        )


if __name__ == "__main__":
    main()
