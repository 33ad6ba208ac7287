"""The checks of what people type on a cluster that runs Slurm."""

import os
import shlex
from collections.abc import Callable

from machines import eventually, expect, read_if_there
from slurm import ask
from trial import ENDLESS, ROOT, Trial, check


def in_batch_job(trial: Trial, flags: str, script: str) -> str:
    """Runs a script to its end, and returns its output."""
    # sbatch --wait would look only every few seconds.
    wrapped = shlex.quote(f"({script}); echo ended with $?")
    job = trial.run(f"sbatch --parsable {flags} --wrap {wrapped}").strip()
    output = trial.folder / f"slurm-{job}.out"
    eventually(lambda: "ended with" in read_if_there(output), f"the end of {script}")
    expect("ended with 0" in output.read_text(), f"{script} failed")
    return output.read_text()


def in_shell(trial: Trial, flags: str, command: str) -> str:
    """Types a command into an interactive job, and returns what the terminal showed."""
    keys, keyboard = os.pipe()
    terminal = f"script -qefc 'srun {flags} --pty env PS1=ready: bash --norc' /dev/null"
    try:
        shell = trial.start(terminal, stdin=keys)
        eventually(lambda: "ready:" in shell.output(), "a prompt")
        os.write(keyboard, f"{command}; exit\n".encode())
        return shell.succeed()
    finally:
        os.close(keys)
        os.close(keyboard)


@check(quick=True, slurm=True)
def srun_without_pmi_meets_through_gloo(trial: Trial) -> None:
    trial.train(f"srun -N3 -n5 {trial.trainer()} --strategy fsdp", "5 ranks (gloo)")
    trial.train(f"srun --mpi=none -N1 -n2 {trial.trainer()}", "2 ranks (gloo)")
    trial.train(f"srun -w gpu02,gpu07 -n4 -m cyclic {trial.trainer()}", "4 ranks (gloo)")


@check(quick=True, slurm=True)
def srun_starts_open_mpi_by_pmix(trial: Trial) -> None:
    trial.train(f"srun --mpi=pmix -N2 -n4 {trial.trainer()}", "4 ranks (mpi)")
    output = trial.train(f"srun --mpi=pmi2 -N2 -n2 {trial.trainer()}", "2 ranks (gloo)")
    expect(output.count("Open MPI usually needs srun --mpi=pmix") == 1, "no single warning")


@check(quick=True, slurm=True)
def srun_starts_mpich_by_pmi2(trial: Trial) -> None:
    trainer = trial.trainer("tests/mpich")
    trial.train(f"srun --mpi=pmi2 -N2 -n3 {trainer}", "3 ranks (mpi)")
    output = trial.train(f"srun --mpi=pmix -N2 -n2 {trainer}", "2 ranks (gloo)")
    expect(output.count("MPICH usually needs srun --mpi=pmi2") == 1, "no single warning")


@check(quick=True, slurm=True)
def a_step_of_one_task_is_no_launcher(trial: Trial) -> None:
    for pmi in ["none", "pmi2", "pmix"]:
        trial.train(f"srun --mpi={pmi} -n1 {trial.trainer()} --ranks 2", "2 ranks (threads)")


@check(slurm=True)
def an_interactive_shell_is_no_launcher(trial: Trial) -> None:
    for flags in ["-n1", "-n3", "-n3 --mpi=pmix"]:
        output = in_shell(trial, flags, f"{trial.trainer()} --ranks 2")
        trial.expect_job(output, "2 ranks (threads)")
    # Without a shell, the task that has the terminal is a rank like the others.
    trial.train(f"script -qec 'srun -n3 --pty {trial.trainer()}' /dev/null", "3 ranks (gloo)")


@check(slurm=True)
def launchers_work_in_an_interactive_shell(trial: Trial) -> None:
    for flags, launcher, ranks in [
        ("-n2 --mpi=pmix", "srun --overlap --mpi=none -n2", "2 ranks (gloo)"),
        ("-n2", "mpirun.openmpi -n 2", "2 ranks (mpi)"),
        ("-n1", f"{trial.program('bin/shardgrad')} run --nproc_per_node=3", "3 ranks (gloo)"),
    ]:
        trial.expect_job(in_shell(trial, flags, f"{launcher} {trial.trainer()}"), ranks)


@check(slurm=True)
def a_batch_script_without_srun_is_warned(trial: Trial) -> None:
    output = in_batch_job(trial, "-n4", trial.trainer())
    trial.expect_job(output, "1 rank (threads)")
    expect("Slurm has room for 4 tasks" in output, "no warning")
    output = in_batch_job(trial, "-n4", f"{trial.trainer()} --ranks 4")
    trial.expect_job(output, "4 ranks (threads)")
    expect("warning" not in output, "a warning without cause")


@check(slurm=True)
def launchers_work_in_a_batch_script(trial: Trial) -> None:
    ours = (
        f"{trial.program('bin/shardgrad')} run --nnodes=2 --nproc_per_node=2 --master_addr=gpu01 "
        f"--node_rank=$SLURM_NODEID {trial.trainer()}"
    )
    for script, ranks in [
        (f"mpirun.openmpi {trial.trainer()}", "4 ranks (mpi)"),
        (f"{trial.program('mpirun.mpich')} {trial.trainer('tests/mpich')}", "4 ranks (mpi)"),
        (f"srun -n2 --ntasks-per-node=1 sh -c '{ours}'", "4 ranks (gloo)"),
    ]:
        trial.expect_job(in_batch_job(trial, "-w gpu01,gpu02 --ntasks-per-node=2", script), ranks)


@check(slurm=True)
def torchrun_works_in_a_batch_script(trial: Trial) -> None:
    script = (
        f"srun {trial.program(trial.torchrun)} --no-python --nnodes=2 --nproc-per-node=2 "
        "--rdzv-backend=c10d --rdzv-endpoint=gpu01:29400 --rdzv-id=$SLURM_JOB_ID "
        f"-- {trial.trainer()}"
    )
    trial.expect_job(in_batch_job(trial, "-w gpu01,gpu02 -n2", script), "4 ranks (gloo)")


@check(slurm=True)
def steps_and_jobs_share_a_node(trial: Trial) -> None:
    # No rank 1 calls before all three ranks 0 have started, so that the meetings overlap.
    gate = "touch started$0; until [ $SLURM_PROCID = 0 ] || [ $(ls started* | wc -l) = 3 ]"
    steps = [
        f"srun --exact -w gpu01 -n2 sh -c '{gate}; do sleep 0.1; done; "
        f"exec {trial.trainer(log=f'log{seed}')} --seed {seed}' {seed}"
        for seed in range(3)
    ]
    other_job = trial.start(steps[2])
    in_batch_job(trial, "-w gpu01 -n4", f"{steps[0]} & {steps[1]} && wait $!")
    other_job.succeed()
    for seed in range(3):
        trial.expect_one_ranks_losses(f"--seed {seed}", f"log{seed}")


@check(slurm=True)
def a_dead_rank_ends_the_step(trial: Trial) -> None:
    for pmi in ["none", "pmix"]:
        doomed = f"{trial.trainer()} {ENDLESS} --timeout 5 & echo $! > rank$SLURM_PROCID; wait $!"
        step = trial.start(f"srun --mpi={pmi} -N2 -n3 sh -c '{doomed}'")
        trial.await_step(step.output, "3 ranks")
        trial.run("kill -9 $(cat rank2)")
        expect(step.wait() != 0, "the step succeeded")
        expect(pmi != "none" or "connection to rank 2" in step.output(), "nobody named rank 2")


@check(slurm=True)
def each_task_finds_its_own_card(trial: Trial) -> None:
    # The simulator shows a task the cards that Slurm gave it. Its NCCL cannot cross processes.
    cards = (
        "CUDA_SIM_DEVICES=$(echo $CUDA_VISIBLE_DEVICES | tr , ' ' | wc -w) "
        "CUDA_SIM_FIRST_DEVICE=$((2 * SLURM_NODEID + ${CUDA_VISIBLE_DEVICES%%,*}))"
    )
    task = shlex.quote(f"{cards} {trial.trainer('tests/sim', device='')} --backend gloo")
    for flags in ["--gpus-per-task=1", "--gpus-per-node=2"]:
        output = trial.train(
            f"srun -N2 --ntasks-per-node=2 -n4 {flags} sh -c {task}", "4 ranks (gloo)"
        )
        expect("cuda (Simulated" in output, f"with {flags} it did not train on the cards")
    output = trial.train(f"srun -N1 -n2 --gpus-per-node=1 sh -c {task}", "2 ranks (gloo)")
    expect("warning: running on the CPU" in output, "it left a card idle in silence")


def requeue_once(trial: Trial, warn: Callable[[str], str]) -> None:
    """`warn(job)` is a command that makes Slurm send the script's signal."""
    submit = f"sbatch --parsable -N2 -n3 --time=60 {ROOT}/samples/train.sbatch run"
    job = trial.run(f"{submit} {trial.trainer()} {ENDLESS} --strategy fsdp").strip()

    def output() -> str:
        return read_if_there(trial.folder / f"slurm-{job}.out")

    trial.await_step(output, "starting afresh")
    trial.run(warn(job))
    eventually(lambda: ask(f"squeue -h -j {job} -o %t") == "PD", "the job's return to the queue")
    trial.run(f"scontrol update job={job} TimeLimit=60")
    trial.await_step(output, r"stopped after step (\d+);.*resuming after step \1 ")
    trial.run(f"scancel {job}")
    eventually(lambda: ask(f"squeue -h -t all -j {job} -o %t") == "CA", "the job's cancellation")
    saved = trial.run(f"{trial.program('bin/shardgrad')} checkpoint run")
    expect(f"ok, step {trial.losses()[-1][0]}," in saved, "cancelling lost steps")
    trial.expect_one_ranks_losses()


@check(quick=True, slurm=True)
def the_script_requeues_after_a_signal(trial: Trial) -> None:
    requeue_once(trial, lambda job: f"scancel --signal=USR1 {job}")


@check(slurm=True)
def the_script_requeues_before_the_time_limit(trial: Trial) -> None:
    requeue_once(trial, lambda job: f"scontrol update job={job} TimeLimit=5")


@check(slurm=True)
def the_script_ends_with_its_trainer(trial: Trial) -> None:
    for flags, status in [("", 0), ("--tp 3", 1)]:
        submit = f"sbatch --wait -n2 {ROOT}/samples/train.sbatch run{status}"
        job = trial.start(f"{submit} {trial.trainer(log=f'log{status}')} {flags}")
        expect(job.wait() == status, f"the job's status is not {status}")
    trial.expect_one_ranks_losses(log="log0")


@check(slurm=True)
def the_script_ends_when_a_rank_stalls(trial: Trial) -> None:
    trainer = f"{trial.trainer()} {ENDLESS} --timeout 5"
    task = f"sh -c 'echo $$ > rank$SLURM_PROCID; exec {trainer} $@ >> output 2>&1' -"
    job = trial.start(f"sbatch --wait -n3 {ROOT}/samples/train.sbatch run {task}")
    trial.await_step(lambda: read_if_there(trial.folder / "output"), "3 ranks")
    trial.run("kill -STOP $(cat rank2)")
    expect(job.wait() != 0, "the job succeeded")
    expect("rank 2" in read_if_there(trial.folder / "output"), "nobody named rank 2")


@check(slurm=True)
def sixty_four_processes_resume_on_forty_eight(trial: Trial) -> None:
    # Each needs more files than this limit allows, as 1,024 do under the usual limit.
    flags = "--batch 96 --strategy fsdp --save run --resume run"
    trainer = f"sh -c 'ulimit -Sn 40; exec {trial.trainer()} {flags} $@' -"
    first = trial.run(f"srun -N3 -n64 {trainer} --stop-after 2")
    second = trial.run(f"srun -N2 -n48 {trainer}")
    expect("fsdp on 64 ranks" in first and "fsdp on 48 ranks" in second, "other sizes ran")
    expect("resuming after step 2 " in second, "it did not resume")
    trial.expect_one_ranks_losses("--batch 96")
