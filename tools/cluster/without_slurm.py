"""The checks of launchers that are started by hand on each machine."""

import signal

from machines import Process, eventually, expect
from trial import ENDLESS, Trial, check, kill, trainers_of


def start_node(trial: Trial, node: str, number: int) -> Process:
    launcher = f"{trial.program('bin/shardgrad')} run --nnodes=2 --nproc_per_node=2"
    return trial.start(
        f"{launcher} --master_addr=gpu01 --node_rank={number} {trial.trainer()}", node
    )


@check(quick=True)
def the_master_takes_its_name_for_loopback(trial: Trial) -> None:
    first, second = start_node(trial, "gpu01", 0), start_node(trial, "gpu02", 1)
    trial.expect_job(first.succeed() + second.succeed(), "4 ranks (gloo)")


@check()
def the_masters_name_is_published_late(trial: Trial) -> None:
    nodes = ["gpu01", "gpu02"]
    for node in nodes:
        trial.machines.publish_names(node, without="gpu01")
    try:
        first, second = [start_node(trial, node, number) for number, node in enumerate(nodes)]
        eventually(lambda: "cannot resolve" in second.output(), "a word on what it waits for")
    finally:
        for node in nodes:
            trial.machines.publish_names(node)
    trial.expect_job(first.succeed() + second.succeed(), "4 ranks (gloo)")


@check(quick=True)
def mpich_trains_and_stops_on_a_signal(trial: Trial) -> None:
    command = f"{trial.program('mpirun.mpich')} -n 3 {trial.trainer('tests/mpich')} --strategy fsdp"
    trial.train(command, "3 ranks (mpi)")
    for number in [signal.SIGUSR1, signal.SIGTERM]:
        job = trial.start(f"exec {command} {ENDLESS} --save run --resume run")
        trial.await_step(job.output, "afresh|resuming")
        job.process.send_signal(number)
        output = job.succeed()
        expect(f"stopped after step {trial.losses()[-1][0]};" in output, "it did not save")
    trial.expect_one_ranks_losses()


def start_late_rank(trial: Trial, ranks: int, milliseconds: int) -> Process:
    program = trial.program("tests/mpich/late_rank")
    return trial.start(f"{trial.program('mpirun.mpich')} -n {ranks} {program} {milliseconds}")


@check(quick=True)
def mpich_ends_though_a_rank_is_late(trial: Trial) -> None:
    for ranks in [2, 3]:
        start_late_rank(trial, ranks, milliseconds=50).succeed()


@check()
def mpich_is_left_when_it_hangs_at_the_end(trial: Trial) -> None:
    job = start_late_rank(trial, ranks=2, milliseconds=2000)
    # An MPICH without the deadlock just ends.
    expect(job.wait() == 0 or "MPI_Finalize has hung" in job.output(), "the cause is not named")


@check(quick=True)
def the_other_mpis_launcher_is_refused(trial: Trial) -> None:
    for launcher, build, name in [
        ("mpich", "bin", "Open MPI"),
        ("openmpi", "tests/mpich", "MPICH"),
    ]:
        job = trial.start(f"{trial.program(f'mpirun.{launcher}')} -n 2 {trial.trainer(build)}")
        expect(job.wait() != 0 and not trial.losses(), "jobs of one rank have trained")
        expect(f"use the launcher of {name}" in job.output(), "the cause is not named")


def start_agent(trial: Trial, node: str, last_call: int, variables: str = "") -> Process:
    """With only one machine there, torchrun waits `last_call` seconds for the second."""
    agent = (
        f"{variables} exec {trial.program(trial.torchrun)} --no-python --nnodes=1:2 "
        "--nproc-per-node=2 --max-restarts=9 --rdzv-backend=c10d --rdzv-endpoint=gpu01:29400 "
        f"--rdzv-id=check --rdzv-conf=last_call_timeout={last_call} -- {trial.trainer()} {ENDLESS} "
        "--strategy fsdp --save run --save-every 2 --resume run"
    )
    return trial.start(agent, node)


def await_attempt(trial: Trial, agent: Process, ranks: int, start: str = "resuming") -> None:
    seen = len(agent.output())
    trial.await_step(lambda: agent.output()[seen:], f"on {ranks} ranks.*{start}")
    eventually(lambda: list(trial.folder.glob("run/*step-*[0-9]")), "a checkpoint")


def stop_and_compare(trial: Trial, agent: Process) -> None:
    agent.process.terminate()
    agent.wait()
    trial.expect_one_ranks_losses()


@check()
def torchrun_resumes_also_on_fewer_machines(trial: Trial) -> None:
    first, second = [start_agent(trial, node, last_call=20) for node in ["gpu01", "gpu02"]]
    await_attempt(trial, first, 4, "afresh")
    # The agent that loses a rank counts the restart, and the other usually does not.
    for agent in [second, first]:
        kill(trainers_of(agent)[:1])
        await_attempt(trial, first, 4)
    kill(second.family())
    await_attempt(trial, first, 2)
    stop_and_compare(trial, first)


@check()
def torchrun_resumes_on_more_machines(trial: Trial) -> None:
    # Without this, torchrun's own agents wait for each other when one joins late.
    own_store = "TORCH_DISABLE_SHARE_RDZV_TCP_STORE=1"
    first = start_agent(trial, "gpu01", 1, own_store)
    await_attempt(trial, first, 2, "afresh")
    start_agent(trial, "gpu02", 1, own_store)
    await_attempt(trial, first, 4)
    stop_and_compare(trial, first)
