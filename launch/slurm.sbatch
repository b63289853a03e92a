#!/usr/bin/env bash
# From the repository's root, on a login node:
#   launch/run.sh --download_only --subsets all
#   sbatch --nodes=2 --gpus-per-node=8 launch/slurm.sbatch --subsets all
# A requeued job runs the same command, and so continues where it stopped. --mem=0 asks for all
# of a node's memory, which --exclusive alone does not give.
#SBATCH --job-name=rfs_dist
#SBATCH --ntasks-per-node=1
#SBATCH --gpus-per-node=8
#SBATCH --exclusive
#SBATCH --mem=0
#SBATCH --time=00:30:00
#SBATCH --requeue
#SBATCH --open-mode=append
set -euo pipefail

# Slurm runs a copy of this script from its spool directory, so $0 is not in the checkout.
root=${RFS_DIST_ROOT:-$SLURM_SUBMIT_DIR}
if [[ ! -f $root/launch/start.py ]]; then
    echo "error: submit from the repository's root, or set RFS_DIST_ROOT to it." >&2
    exit 1
fi
# shellcheck source=launch/environment.sh
source "$root/launch/environment.sh"
use_environment # before srun, so that the nodes do not install concurrently

# Runs in a job step, which sees only the allocated GPUs. This script sees all of a node's.
count_gpus() {
    srun --ntasks-per-node=1 python -c 'import torch; print(max(1, torch.cuda.device_count()))' |
        sort -n | sed -n 1p
}
ranks_per_node=${RANKS_PER_NODE:-$(count_gpus)}
nodes=$(scontrol show hostnames "$SLURM_JOB_NODELIST")
# The port depends on the job and the attempt, since a preempted attempt may still hold its port.
port=${MASTER_PORT:-$((20000 + (SLURM_JOB_ID * 7 + ${SLURM_RESTART_COUNT:-0}) % 10000))}

export ACCELERATE_CONFIG=$root/launch/multi_node.yaml
export ACCELERATE_FLAGS="--num_machines=$SLURM_JOB_NUM_NODES \
--num_processes=$((SLURM_JOB_NUM_NODES * ranks_per_node)) \
--main_process_ip=${nodes%%$'\n'*} --main_process_port=$port"

# One launcher a node: Accelerate starts the node's ranks itself. A site's default CPU binding
# could confine them all to one core.
# shellcheck disable=SC2016 # each node expands its own SLURM_NODEID
exec srun --ntasks-per-node=1 --cpu-bind=none --kill-on-bad-exit=1 bash -c \
    'ACCELERATE_FLAGS+=" --machine_rank=$SLURM_NODEID" exec "$@"' launcher \
    "$root/launch/run.sh" "$@"
