"""Runs the checks. tools/cluster-check starts this as root, in namespaces of its own."""

import argparse
import os
import shutil
import sys
import tempfile
import time
from pathlib import Path

import under_slurm  # noqa: F401
import without_slurm  # noqa: F401
from machines import SUBNET, Failure, Machines, Unavailable, read_if_there
from slurm import ask, start_slurm
from trial import CHECKS, Check, Trial

# Nothing of the caller's launcher may reach the jobs, and MPI keeps to the cluster's network.
ENVIRONMENT = {
    "PATH": os.environ["PATH"] + ":/usr/sbin:/sbin",
    "LD_LIBRARY_PATH": os.environ.get("LD_LIBRARY_PATH", ""),
    "OMP_WAIT_POLICY": "passive",
    "OMPI_ALLOW_RUN_AS_ROOT": "1",
    "OMPI_ALLOW_RUN_AS_ROOT_CONFIRM": "1",
    "OMPI_MCA_rmaps_base_oversubscribe": "1",
    "PRTE_MCA_rmaps_default_mapping_policy": ":oversubscribe",
    "OMPI_MCA_hwloc_base_binding_policy": "none",
    "OMPI_MCA_pml": "ob1",
    "OMPI_MCA_btl": "self,tcp",
    "OMPI_MCA_btl_tcp_if_include": SUBNET,
    "OMPI_MCA_oob_tcp_if_include": SUBNET,
    "UCX_TLS": "self,tcp",
    "UCX_NET_DEVICES": "eth0",
}


def attempt(check: Check, trial: Trial) -> str:
    """Returns the verdict, and any details on further lines."""
    try:
        check.run(trial)
    except Unavailable as reason:
        return f"skipped: {reason}"
    except Failure as failure:
        outputs = sorted(trial.folder.glob("*.out"), key=os.path.getmtime)
        return "\n".join([f"FAILED: {failure}", *(read_if_there(path)[-3000:] for path in outputs)])
    finally:
        trial.clean_up()
        if check.needs_slurm:
            ask("scancel --user=root")  # this cluster has no jobs but the check's
    return "ok"


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--build", type=Path, required=True)
    parser.add_argument("--torchrun", required=True)
    parser.add_argument("--quick", action="store_true")
    parser.add_argument("words", nargs="*", default=[""])
    options = parser.parse_args()
    if os.getppid() != 1:
        parser.error("start this through tools/cluster-check, which isolates it")
    chosen = [
        check
        for check in CHECKS
        if (check.quick or not options.quick)
        and any(word in check.run.__name__ for word in options.words)
    ]
    if not chosen:
        parser.error("no check has such a name")

    folder = Path(
        tempfile.mkdtemp(prefix="shardgrad-cluster-", dir="/tmp")
    )  # sockets need it short
    os.environ.clear()
    os.environ.update(ENVIRONMENT, HOME=str(folder), TMPDIR=str(folder))
    no_slurm = ""
    try:
        machines = Machines(folder)
    except Unavailable as reason:
        print(f"skipped: cannot make the machines: {reason}")
        shutil.rmtree(folder)
        return 0 if options.quick else 1
    try:
        if any(check.needs_slurm for check in chosen):
            start_slurm(machines, folder / "slurm")
    except Unavailable as reason:
        no_slurm = str(reason).partition("\n")[0]
        print(reason)

    verdicts = []
    for check in chosen:
        name, started = check.run.__name__, time.monotonic()
        torchrun = shutil.which(options.torchrun) or options.torchrun
        trial = Trial(machines, folder / name, options.build.resolve(), os.path.abspath(torchrun))
        trial.folder.mkdir()
        verdict = (
            f"skipped: {no_slurm}" if check.needs_slurm and no_slurm else attempt(check, trial)
        )
        print(
            f"{name.replace('_', ' '):50}{time.monotonic() - started:4.0f} s  {verdict}", flush=True
        )
        verdicts.append(verdict.partition(":")[0])
    print(", ".join(f"{verdicts.count(kind)} {kind}" for kind in ["ok", "skipped", "FAILED"]))
    if "FAILED" in verdicts:
        print(f"the jobs' and the daemons' output is in {folder}")
        return 1
    shutil.rmtree(folder, ignore_errors=True)
    return 0


if __name__ == "__main__":
    sys.exit(main())
