"""Slurm's daemons, with their settings, key and sockets in one folder."""

import os
import shutil
import stat
import subprocess
from pathlib import Path

from machines import ADDRESSES, NODES, Failure, Machines, Process, Unavailable, eventually

# A requeued job waits until its credential has expired. The cores and memory are made up.
SETTINGS = """
ClusterName=check
SlurmctldHost=login({login})
SlurmUser=root
AuthInfo=socket={folder}/munge.socket,cred_expire=10
StateSaveLocation={folder}/state
SlurmctldPidFile={folder}/slurmctld.pid
SlurmdPidFile={folder}/%n.pid
SlurmdSpoolDir={folder}/%n
TmpFS={folder}/%n
MailProg=/bin/true
MpiDefault=none
ProctrackType=proctrack/linuxproc
TaskPlugin=task/none
SelectType=select/cons_tres
SelectTypeParameters=CR_CPU
SchedulerParameters=sched_interval=1,batch_sched_delay=0
SlurmdParameters=config_overrides
MessageTimeout=60
GresTypes=gpu
NodeName=DEFAULT CPUs=24 Gres=gpu:2
{nodes}
PartitionName=all Nodes=ALL Default=YES State=UP
"""


def ask(command: str) -> str:
    """The output of one of Slurm's commands."""
    return subprocess.run(
        command.split(), capture_output=True, text=True, check=False
    ).stdout.strip()


def start_slurm(machines: Machines, folder: Path) -> None:
    for program in ["munged", "slurmctld", "slurmd", "srun"]:
        if shutil.which(program) is None:
            raise Unavailable(f"{program} is not installed")
    for name in ["state", *NODES]:
        (folder / name).mkdir(parents=True)
    nodes = "\n".join(f"NodeName={name} NodeAddr={ADDRESSES[name]}" for name in NODES)
    settings = SETTINGS.format(folder=folder, login=ADDRESSES["login"], nodes=nodes)
    (folder / "slurm.conf").write_text(settings)
    (folder / "cgroup.conf").write_text("CgroupPlugin=cgroup/v1\n")  # the other needs systemd
    # Slurm hands out any device as a card, so these are /dev/null and /dev/zero.
    for card, minor in enumerate([3, 5]):
        os.mknod(folder / f"card{card}", stat.S_IFCHR | 0o600, os.makedev(1, minor))
    (folder / "gres.conf").write_text(f"Name=gpu File={folder}/card[0-1]\n")
    (folder / "munge.key").write_bytes(os.urandom(128))
    (folder / "munge.key").chmod(0o600)
    os.environ["SLURM_CONF"] = str(folder / "slurm.conf")

    files = " ".join(f"--{kind}-file={folder}/munge.{kind}" for kind in ["key", "pid", "seed"])
    # Without --force it refuses a folder under /tmp.
    daemons = [
        Process(f"munged --foreground --force --socket={folder}/munge.socket {files}", folder)
    ]
    try:
        eventually((folder / "munge.socket").exists, "munged", 30)
        daemons.append(Process("slurmctld -D", folder))
        eventually(lambda: "UP" in ask("scontrol ping"), "slurmctld", 30)
        daemons += [Process(machines.on(name, "slurmd -D"), folder) for name in NODES]
        eventually(lambda: ask("sinfo -h -o %D/%t") == f"{len(NODES)}/idle", "the nodes", 60)
    except Failure as failure:
        last_words = "".join(daemon.output()[-600:] for daemon in daemons)
        raise Unavailable(f"Slurm does not start: {failure}\n{last_words}") from None
