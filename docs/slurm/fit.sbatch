#!/bin/bash
# The paper's pretraining on 4 nodes of 8 GPUs: sbatch fit.sbatch SHARDS RUN
#SBATCH --nodes=4
#SBATCH --ntasks-per-node=8
#SBATCH --gpus-per-node=8
#SBATCH --cpus-per-task=8
#SBATCH --time=24:00:00
#SBATCH --signal=USR1@300
#SBATCH --requeue
#SBATCH --open-mode=append

srun dtp fit --config oxe --data.root "$1" --trainer.default_root_dir "$2" "${@:3}"
status=$?

# 138 means that dtp saved and stopped on SIGUSR1, shortly before the time limit.
# On pre-emption SLURM sends SIGTERM, on which dtp also saves, and requeues the job by itself.
if [ "$status" -eq 138 ]; then
    scontrol requeue "$SLURM_JOB_ID"
fi
exit "$status"
