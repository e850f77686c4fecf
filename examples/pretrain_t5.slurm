#!/usr/bin/env bash
#SBATCH --job-name=pretrain-t5 --nodes=2 --ntasks-per-node=8 --gpus-per-node=8 --cpus-per-task=8 --requeue
# Continues mT5-large by span corruption on 2 x 8 GPUs, with a vocabulary trimmed to the corpus.
#
#   TEXT=corpus.jsonl OUT=runs/mt5 sbatch examples/pretrain_t5.slurm [more flags]
#
# Submit it from the checkout. Submitted again, it resumes.
# SMALL=1 bash examples/pretrain_t5.slurm runs t5-small on 2 CPU ranks, without SLURM and without fp16.
set -euo pipefail
: "${TEXT:?}" "${OUT:?}"

model=${MODEL:-google/mt5-large} json=examples/pretrain_t5.deepspeed.json launcher=srun
sizes="--seq-length 512 --split 999,1 --train-epochs 1 --eval-interval-epochs 0.01 --save-interval-epochs 0.01"
sizes+=" --eval-iters 1000000"
mkdir -p "$OUT"
if [[ ${SMALL:-} ]]; then
    model=${MODEL:-google-t5/t5-small} launcher=
    sizes="--device cpu --dp 2 --seq-length 64 --split 9,1 --train-iters 20 --eval-iters 4"
    sizes+=" --eval-interval 10 --save-interval 10"
    grep -v '"fp16"' $json > "$OUT/deepspeed.json"
    json=$OUT/deepspeed.json
fi

if [[ ! -e $OUT/corpus_text_document.idx ]]; then
    python examples/trim_vocabulary.py "$model" "$TEXT" "$OUT/vocabulary"
    python tools/preprocess_data.py --input "$TEXT" --tokenizer "$OUT/vocabulary" --output-prefix "$OUT/corpus"
fi

# The limit counts the last checkpoint too, so the best three stay beside it.
$launcher python pretrain_t5.py --load "$model" \
    --tokenizer "$OUT/vocabulary" --keep-tokens "$OUT/vocabulary/keep_tokens.json" \
    --data-path "$OUT/corpus_text_document" --deepspeed --deepspeed-config "$json" $sizes --zero-shot-evaluation \
    --save "$OUT/checkpoints" --save-total-limit 4 --metric-for-best-model valid_loss \
    --tensorboard-dir "$OUT/tensorboard" --metrics-file "$OUT/metrics.jsonl" "$@"

# An interrupted run saves and exits with 0 too, so the export is named after its step.
hf=$OUT/hf-$(ls "$OUT/checkpoints" | tail -n 1)
[[ -e $hf ]] || python tools/convert_checkpoint.py --load "$OUT/checkpoints" --save "$hf" --to hf
