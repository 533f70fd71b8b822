#!/bin/bash
# Sweeps every node of the job, and puts them side by side. peersweep must be on the PATH of each.
#
#     sbatch --nodes=16 --gpus-per-node=8 slurm/sweep.sbatch [flags for peersweep sweep]
#
#SBATCH --job-name=peersweep
#SBATCH --output=peersweep-%j.out
#SBATCH --gpus-per-node=8
#SBATCH --ntasks-per-node=1
#SBATCH --exclusive
#SBATCH --mem=0
#SBATCH --time=30
#SBATCH --no-kill
#SBATCH --no-requeue
set -euo pipefail

results=results/$SLURM_JOB_ID
export CUDA_DEVICE_ORDER=PCI_BUS_ID # the order in which Slurm numbers GPUs

# A node that dies before it writes anything still gets a folder, and so a line in the comparison.
for node in $(scontrol show hostnames "$SLURM_JOB_NODELIST"); do
    mkdir -p "$results/nodes/$node"
done

# One node's failure must not end the others' sweeps, nor this script. --gpus makes a missing GPU a fault,
# and --deadline leaves time for the comparison inside the job's limit.
srun --kill-on-bad-exit=0 --wait=0 --no-kill \
    peersweep sweep --machine real --gpus "${SLURM_GPUS_PER_NODE##*:}" --deadline 1500 \
    --out "$results/nodes/{host}" "$@" >"$results/sweeps.log" 2>&1 || true

peersweep report "$results"/nodes/* --out "$results"
