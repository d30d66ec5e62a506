#!/bin/bash
# One task for each GPU. shardwise.init() finds the other ranks from SLURM's variables.
#     sbatch slurm.sh weather.py --input era5.nc --variables t2m u10 v10
# Transformers' Trainer and accelerate read torchrun's variables, which shardwise.init() sets: call it before them.
#SBATCH --job-name=shardwise
#SBATCH --nodes=2
#SBATCH --ntasks-per-node=4
#SBATCH --gpus-per-node=4
#SBATCH --cpus-per-task=8
#SBATCH --time=01:00:00

set -eu
export OMP_NUM_THREADS="${SLURM_CPUS_PER_TASK:-1}"
# If one rank fails, end the others, which would otherwise wait for it.
srun --kill-on-bad-exit python "$@"
