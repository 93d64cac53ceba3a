#!/bin/bash
# sbatch --job-name=shop docker/slurm.sbatch data=file data.path=/shared/logs data.label=clicked
#SBATCH --job-name=recsys
#SBATCH --nodes=2
#SBATCH --ntasks-per-node=1
#SBATCH --gpus-per-node=8
#SBATCH --cpus-per-task=64
#SBATCH --requeue
#SBATCH --open-mode=append
# This script gets SIGUSR1 five minutes before the time is up.
#SBATCH --signal=B:USR1@300
set -euo pipefail

export RECSYS_CACHE_DIR=/shared/cache
first=$(scontrol show hostnames "$SLURM_JOB_NODELIST" | sed -n 1p)

# Slurm requeues no job that runs out of time. So have the run save, and then ask for it.
save_and_requeue() {
    scancel --signal=TERM "$SLURM_JOB_ID"
    wait
    scontrol requeue "$SLURM_JOB_ID"
}
trap save_and_requeue USR1

# The job's name is the run's, so a requeued job continues it, and so does a new sbatch.
srun torchrun --nnodes="$SLURM_NNODES" --nproc-per-node=gpu \
    --rdzv-backend=c10d --rdzv-endpoint="$first:29500" --rdzv-id="$SLURM_JOB_ID" \
    --max-restarts=3 --shutdown-timeout=270 \
    -m recsys train "run_dir=/shared/runs/$SLURM_JOB_NAME" "$@" &
wait $!
