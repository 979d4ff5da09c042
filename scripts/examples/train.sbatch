#!/usr/bin/env bash
#SBATCH --job-name=mlxcluster
#SBATCH --nodes=2
#SBATCH --ntasks-per-node=1
#SBATCH --time=01:00:00
#SBATCH --signal=TERM@120
#
# Submit from an environment that has mlxcluster, with the command as arguments:
#   sbatch scripts/examples/train.sbatch train --algo grpo --data posts.csv --out runs/posts
#   sbatch --nodes=4 --gpus-per-node=1 scripts/examples/train.sbatch run train.py
# The ranks find each other by SLURM's variables. Two minutes before the time is up they are
# sent SIGTERM, on which `train` saves.
set -euo pipefail

# srun hands this to every rank, and it lasts for this job only.
MLXCLUSTER_TOKEN=$(python3 -c 'import secrets; print(secrets.token_hex(16))')
export MLXCLUSTER_TOKEN

srun --kill-on-bad-exit=0 mlxcluster "$@"
