#!/usr/bin/env python3
"""Measures this CPU's limits, runs bench, its floor and its twin in PyTorch in turns, and
prints the medians of the rounds.

    ./run bench --python ENV/bin/python
    ./run bench --python ENV/bin/python --ranks 2 --strategy ddp fsdp -- transformer

PyTorch's figure is the best of every interpreter given, eager and (with --compile) compiled.
It gets tcmalloc where that is installed, which makes it faster. The llama workloads run in the
interpreters that have transformers and peft.
"""

import argparse
import ctypes.util
import functools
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
WORKLOADS = ["mlp", "cnn", "gpt-tiny", "transformer", "gpt2", "llama", "llama-lora", "llama-decode"]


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
    # On a shared machine one try can find half of the peak.
    command = [str(PROGRAMS / "bench_kernels"), *flags]
    reports = [json.loads(output_of(command, environment)) for _ in range(5)]
    limits = {
        key: max(float(report["context"][key]) for report in reports) / 1e9
        for key in ("fp32_flops", "bf16_flops", "bytes_per_second")
    }
    print(
        f"peak: {limits['fp32_flops']:.0f} GFLOP/s in fp32, {limits['bf16_flops']:.0f} in bf16; "
        f"memory: {limits['bytes_per_second']:.0f} GB/s; "
        f"a small op with its backward: {reports[-1]['benchmarks'][0]['real_time']:.0f} ns\n"
    )
    return limits


@functools.cache
def has_peft(python: str) -> bool:
    test = "import importlib.util, sys; sys.exit(importlib.util.find_spec('peft') is None)"
    return subprocess.run([python, "-c", test], check=False).returncode == 0


def twins_of(workload: str, strategy: str, args: argparse.Namespace) -> list[list[str]]:
    if workload.startswith("llama"):
        usable = [python for python in args.python if has_peft(python) and args.ranks == 1]
        return [[python, str(TOOLS / "hf_bench.py")] for python in usable]
    modes: list[list[str]] = [[], ["--compile"]] if args.compile else [[]]
    script = [str(TOOLS / "torch_bench.py"), "--strategy", strategy]
    return [[python, *script, *mode] for python in args.python for mode in modes]


def median(runs: list[Any], key: str) -> float:
    return float(statistics.median(run[key] for run in runs))


def compare(
    workload: str, precision: str, strategy: str, peak: float, args: argparse.Namespace
) -> str:
    threads = max(args.threads // args.ranks, 1)
    flags = [workload, "--precision", precision, "--threads", str(threads)]
    launcher = [str(PROGRAMS / "shardgrad"), "run", f"--nproc_per_node={args.ranks}"]
    start = launcher if args.ranks > 1 else []
    twins = twins_of(workload, strategy, args)
    ours: list[Any] = []
    floors: list[Any] = []
    theirs: list[list[Any]] = [[] for _ in twins]
    for _ in range(args.rounds):
        if workload != "cnn":  # its time goes into convolutions
            floors.append(measure([str(PROGRAMS / "bench_floor"), *flags]))
        ours.append(measure([*start, str(PROGRAMS / "bench"), *flags, "--strategy", strategy]))
        for runs, twin in zip(theirs, twins, strict=True):
            runs.append(measure([*start, *twin, *flags], torch_environment()))

    def ratio(upper: list[Any], lower: list[Any], key: str = "step_ms") -> float:
        pairs = zip(upper, lower, strict=True)
        return float(statistics.median(one["step_ms"] / other[key] for one, other in pairs))

    mine = median(ours, "step_ms")
    cells = [f"`{workload}` {precision} {strategy}", f"{mine:.2f}", "-", "-", "-", "-", "-"]
    if floors:
        cells[2:4] = f"{median(floors, 'floor_ms'):.2f}", f"{ratio(ours, floors, 'floor_ms'):.2f}"
    if floors and peak:
        cells[4] = f"{1e3 * floors[0]['gflop'] * args.ranks / mine / peak:.0%}"
    cells += [str(ours[0]["peak_rss_mb"]), "-"]
    if twins:
        best = min(theirs, key=lambda runs: median(runs, "step_ms"))
        if ours[0]["parameters"] != best[0]["parameters"]:
            raise SystemExit(f"{workload}: the two models differ in their number of parameters")
        cells[5:7] = f"{median(best, 'step_ms'):.2f}", f"{ratio(best, ours):.2f}"
        cells[8] = str(best[0]["peak_rss_mb"])
    return f"| {' | '.join(cells)} |"


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("workloads", nargs="*", help=f"by default {', '.join(WORKLOADS)}")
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
    if unknown := set(args.workloads) - set(WORKLOADS):
        parser.error(f"there is no workload {unknown.pop()}")
    if not args.python and importlib.util.find_spec("torch"):
        args.python = [sys.executable]
    if not args.python:
        print("No PyTorch here, so only our side runs. Give --python one that has it.")

    limits = machine_limits(args.threads)
    print("| workload | ms | floor | over it | of peak | PyTorch | speed-up | MiB | PyTorch's |")
    print("|---" * 9 + "|")
    strategies = args.strategy if args.ranks > 1 else ["single"]
    for precision, workload, strategy in itertools.product(
        args.precision, args.workloads or WORKLOADS, strategies
    ):
        print(
            compare(workload, precision, strategy, limits[f"{precision}_flops"], args), flush=True
        )


if __name__ == "__main__":
    main()
