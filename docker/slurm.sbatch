#!/bin/bash
# sbatch docker/slurm.sbatch data=file data.path=/shared/logs data.label=clicked
#SBATCH --job-name=recsys
#SBATCH --nodes=2
#SBATCH --ntasks-per-node=1
#SBATCH --gpus-per-node=8
#SBATCH --cpus-per-task=64
#SBATCH --requeue
#SBATCH --open-mode=append
# The launchers get SIGTERM five minutes before the time is up, and the run saves.
#SBATCH --signal=TERM@300
set -euo pipefail

export RECSYS_CACHE_DIR=/shared/cache
first=$(scontrol show hostnames "$SLURM_JOB_NODELIST" | sed -n 1p)

# A requeued job keeps its number, and so continues its run.
srun torchrun --nnodes="$SLURM_NNODES" --nproc-per-node=gpu \
    --rdzv-backend=c10d --rdzv-endpoint="$first:29500" --rdzv-id="$SLURM_JOB_ID" \
    --max-restarts=3 --shutdown-timeout=270 \
    -m recsys train "run_dir=/shared/runs/$SLURM_JOB_ID" "$@"
