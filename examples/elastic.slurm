#!/usr/bin/env bash
#SBATCH --job-name=elastic --nodes=8-16 --ntasks-per-node=1 --gpus-per-node=8 --exclusive --time=24:00:00
#SBATCH --no-kill --requeue --signal=B:USR1@600 --open-mode=append
# Pretrains on as many machines as SLURM gives, goes on without those that fail, and requeues itself until it is done.
#
#   OUT=/shared/run sbatch examples/elastic.slurm --model llama3-8b --data-path PREFIX --global-batch-size 1024 ...
#
# Submit it from the checkout. MIN_NODES is the fewest machines that are worth going on with.
set -euo pipefail
: "${OUT:?}"
mkdir -p "$OUT"

# Ten minutes before the time limit, the kill switch makes the run save and exit.
switch=$OUT/time-is-up
rm -f "$switch"
trap 'touch "$switch"' USR1

# With a store that outlives its ranks, torchrun cannot take in a machine or replace rank 0's.
export TORCH_DISABLE_SHARE_RDZV_TCP_STORE=1

# This script's machine holds the rendezvous. If it fails, SLURM itself requeues the job.
nodes=$SLURM_JOB_NUM_NODES
srun --no-kill --kill-on-bad-exit=0 --wait=0 torchrun --nnodes "${MIN_NODES:-$(((nodes + 1) / 2))}:$nodes" \
    --nproc-per-node "${RANKS_PER_NODE:-gpu}" --max-restarts 20 \
    --rdzv-backend c10d --rdzv-id "$SLURM_JOB_ID" --rdzv-endpoint "$(hostname):${PORT:-29500}" \
    pretrain_llama.py --layout auto --save "$OUT/checkpoints" --save-interval-minutes 10 --save-total-limit 3 \
    --kill-switch-path "$switch" --metrics-file "$OUT/metrics.jsonl" --data-cache-path "$OUT/cache" "$@" &
step=$!
while kill -0 $step 2> /dev/null; do wait $step || true; done  # the signal ends a wait early
status=0
wait $step || status=$?

# A step that lost a machine fails even if the run is complete. The next launch then says so, and exits with 0.
newest=$(ls "$OUT/checkpoints" 2> /dev/null | tail -n 1 || true)
if [[ $status == 0 && ! -e $switch ]]; then
    exit 0
elif [[ $status != 0 && $newest == "$(cat "$OUT/failed-at" 2> /dev/null)" ]]; then
    echo "The run has failed without saving anything new, so it is not requeued." >&2
    exit $status
fi
[[ $status == 0 ]] || echo "$newest" > "$OUT/failed-at"
scontrol requeue "$SLURM_JOB_ID"
