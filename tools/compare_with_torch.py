#!/usr/bin/env python3
"""Runs build/bin/bench and torch_bench.py in turns, and prints a table of step times and ratios.

    tools/compare_with_torch.py --python ENV/bin/python gpt-tiny gpt2

PyTorch's figure is the best of every interpreter given, eager and (with --compile) compiled.
It gets tcmalloc where that is installed, which makes it faster.
"""

import argparse
import ctypes.util
import json
import os
import statistics
import subprocess
from pathlib import Path

TOOLS = Path(__file__).resolve().parent


def torch_environment() -> dict[str, str]:
    environment = {key: value for key, value in os.environ.items() if "OPENBLAS_" not in key}
    if tcmalloc := ctypes.util.find_library("tcmalloc_minimal"):
        environment["LD_PRELOAD"] = tcmalloc
    return environment


def measure(command: list[str], environment: dict[str, str] | None) -> dict[str, float]:
    done = subprocess.run(command, env=environment, stdout=subprocess.PIPE, text=True, check=True)
    figures: dict[str, float] = json.loads(done.stdout.splitlines()[-1])
    return figures


def compare(workload: str, args: argparse.Namespace) -> str:
    flags = [workload, "--precision", args.precision, "--threads", str(args.threads)]
    modes: list[list[str]] = [[], ["--compile"]] if args.compile else [[]]
    peers = [[py, str(TOOLS / "torch_bench.py"), *mode] for py in args.python for mode in modes]
    ours: list[dict[str, float]] = []
    theirs: list[list[dict[str, float]]] = [[] for _ in peers]
    for _ in range(args.rounds):
        ours.append(measure([args.bench, *flags], None))
        for runs, peer in zip(theirs, peers, strict=True):
            runs.append(measure([*peer, *flags], torch_environment()))

    def step_ms(runs: list[dict[str, float]]) -> float:
        return statistics.median(run["step_ms"] for run in runs)

    best = min(theirs, key=step_ms)
    if ours[0]["parameters"] != best[0]["parameters"]:
        raise SystemExit(f"{workload}: the two models differ in their number of parameters")
    return (
        f"| `{workload}` | {step_ms(ours):.2f} | {step_ms(best):.2f} "
        f"| {step_ms(best) / step_ms(ours):.2f} "
        f"| {ours[0]['peak_rss_mb']} | {best[0]['peak_rss_mb']} |"
    )


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("workloads", nargs="+")
    parser.add_argument("--python", action="append", required=True, help="one that has PyTorch")
    parser.add_argument("--bench", default=str(TOOLS.parent / "build/bin/bench"))
    parser.add_argument("--precision", choices=["fp32", "bf16"], default="fp32")
    parser.add_argument("--threads", type=int, default=os.cpu_count())
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--compile", action="store_true")
    args = parser.parse_args()

    print("| workload | ms per step | PyTorch's | speed-up | peak MiB | PyTorch's |")
    print("|---|---|---|---|---|---|")
    for workload in args.workloads:
        print(compare(workload, args), flush=True)


if __name__ == "__main__":
    main()
