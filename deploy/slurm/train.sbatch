#!/usr/bin/env bash
#SBATCH --nodes=4
#SBATCH --ntasks-per-node=8
#SBATCH --gpus-per-node=8
#
# Runs a command on every task, beside a daemon of your own on every node. Nothing needs root.
# If the command fails, the job's output ends with the reason, and a session keeps the evidence.
# Usage: sbatch train.sbatch python train.py
set -euo pipefail

# The files of "Certificates" in docs/security.md, in a folder that every node has.
keys=${PLANETRACE_KEYS:-$HOME/.planetrace}
# Jobs that share a node must not share a port or a folder.
port=$((20000 + SLURM_JOB_ID % 10000))
export PLANETRACE_RUNTIME_DIR=/tmp/planetrace-$UID-$SLURM_JOB_ID

# --overlap takes no CPU or GPU from the job, which goes on if this step fails.
exec 3> >(
  exec srun --overlap --nodes="$SLURM_JOB_NUM_NODES" --ntasks="$SLURM_JOB_NUM_NODES" \
    --ntasks-per-node=1 --kill-on-bad-exit=0 --wait=0 --mpi=none --input=all \
    planetraced --exit-with-stdin --history 5min \
    --listen "0.0.0.0:$port" --peer-listen "0.0.0.0:$port" \
    --tls-cert "$keys/daemon.pem" --tls-key "$keys/daemon.key" --token-file "$keys/token"
)
daemons=$!
# The daemons stop when their input closes. A signal to srun would have Slurm log a failed step.
trap 'exec 3>&-; timeout 5 tail --pid="$daemons" -f /dev/null || true' EXIT

# One task of an array has the id of the whole array, so a task goes by its index.
job=$SLURM_JOB_ID
[[ -z ${SLURM_ARRAY_TASK_ID:-} ]] || job=${SLURM_ARRAY_JOB_ID}_$SLURM_ARRAY_TASK_ID
flags=(--slurm-job "$job" --port "$port")
flags+=(--tls-ca "$keys/ca.pem" --tls-name planetrace --token-file "$keys/token")
echo "To capture: planetrace capture$(printf ' %q' "${flags[@]}")"

status=0
srun planetrace run -- "$@" || status=$?
# The history ends with the daemons, so a failure is explained now, while they still run.
if ((status != 0)); then
  planetrace why "${flags[@]}" -o "planetrace-$job-$(date +%Y%m%d-%H%M%S)" || true
fi
exit "$status"
