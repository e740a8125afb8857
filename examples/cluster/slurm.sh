#!/usr/bin/env bash
# Trains under Slurm, and goes back into the queue on pre-emption or shortly before the time limit.
# Options given to sbatch replace those below; the tasks must be as many as the trainer's ranks.
#
#   sbatch --nodes 4 examples/cluster/slurm.sh out/gpt/train --data tokens.bin --out /shared/run
#
#SBATCH --ntasks-per-node=8
#SBATCH --gpus-per-node=8
# All of each node's cores and memory. Slurm's default is one core a rank, which the rank would have
# to share with a thread of NCCL's that spins for each communicator.
#SBATCH --exclusive
#SBATCH --mem=0
#SBATCH --requeue
#SBATCH --open-mode=append
# With no "B:", the signal goes to the ranks. Allow them the time for one step and one save.
#SBATCH --signal=TERM@300

# When Slurm ends the job itself, it signals this script too, which must outlast the save.
is_ended_by_slurm=false
trap 'is_ended_by_slurm=true' TERM

# NCCL itself keeps its threads near their GPU.
srun --cpu-bind=none --kill-on-bad-exit "$@"
status=$?

# 143 is a save after SIGTERM. If Slurm is ending the job, it requeues it or not as it sees fit, so
# a job that you cancel stays cancelled.
if ((status == 143)) && ! $is_ended_by_slurm; then
  scontrol requeue "$SLURM_JOB_ID"
fi
exit "$status"
