#!/bin/bash
# Trains under Slurm for as many time limits as it takes. Five minutes before each, the trainer
# saves and stops, and the job goes back into the queue to resume.
#
#   sbatch --nodes=2 --ntasks-per-node=8 --gpus-per-node=8 --cpus-per-task=8 --time=4:00:00 \
#       train.sbatch FOLDER train_gpt --data book.txt --strategy fsdp --save-every 1000
#
# Every node must see FOLDER, which gets the checkpoints.

#SBATCH --signal=USR1@300
#SBATCH --requeue
#SBATCH --open-mode=append

folder=${1:?give a folder for the checkpoints, and then the trainer with its flags}
shift
stopped=75

# Some versions of srun do not take this over from sbatch, and would give each rank one core.
if [[ -n $SLURM_CPUS_PER_TASK ]]; then export SRUN_CPUS_PER_TASK=$SLURM_CPUS_PER_TASK; fi

# Ranks end together, so one that outlives the others has stalled, and srun would wait for ever.
srun --wait=20 "$@" --save "$folder" --resume "$folder" --stop-status $stopped
status=$?
if ((status == stopped)); then exec scontrol requeue "$SLURM_JOB_ID"; fi
exit $status
