#!/bin/bash
# One dataset, converted by 16 jobs: sbatch convert.sbatch SOURCE SHARDS
#SBATCH --array=0-15
#SBATCH --cpus-per-task=8
#SBATCH --mem-per-cpu=2G
#SBATCH --requeue

# 16 rather than the array's size, so that one failed task can be submitted again alone.
dtp convert "$1" --out "$2" --task "$SLURM_ARRAY_TASK_ID/16" --workers "$SLURM_CPUS_PER_TASK" "${@:3}"
