#!/usr/bin/env bash
#SBATCH --nodes=4
#SBATCH --ntasks-per-node=8
#SBATCH --gpus-per-node=8
#
# Runs a command on every task, beside a daemon of your own on every node. Nothing needs root.
# Usage: sbatch train.sbatch python train.py
set -euo pipefail

# The files of "Certificates" in docs/security.md, in a folder that every node has.
keys=${PLANETRACE_KEYS:-$HOME/.planetrace}
# Jobs that share a node must not share a port or a folder.
port=$((20000 + SLURM_JOB_ID % 10000))
export PLANETRACE_RUNTIME_DIR=/tmp/planetrace-$UID-$SLURM_JOB_ID

# --overlap takes no CPU or GPU from the job, which goes on if this step fails.
srun --overlap --nodes="$SLURM_JOB_NUM_NODES" --ntasks="$SLURM_JOB_NUM_NODES" --ntasks-per-node=1 \
  --kill-on-bad-exit=0 --wait=0 --mpi=none --input=none \
  planetraced --history 5min --listen "0.0.0.0:$port" --peer-listen "0.0.0.0:$port" \
  --tls-cert "$keys/daemon.pem" --tls-key "$keys/daemon.key" --token-file "$keys/token" &
daemons=$!
trap 'kill "$daemons" 2>/dev/null || true' EXIT

# One task of an array has the id of the whole array, so a task goes by its index.
job=$SLURM_JOB_ID
[[ -z ${SLURM_ARRAY_TASK_ID:-} ]] || job=${SLURM_ARRAY_JOB_ID}_$SLURM_ARRAY_TASK_ID
printf 'To capture: planetrace capture --slurm-job %s --port %s' "$job" "$port"
printf ' --tls-ca %q --tls-name planetrace --token-file %q\n' "$keys/ca.pem" "$keys/token"

srun planetrace run -- "$@"
