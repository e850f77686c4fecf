#!/usr/bin/env bash
# Tunes t5-small to summarize dialogues on 8 GPUs under ZeRO-3, and scores ROUGE before training and after each epoch.
#
#   TRAIN=train.jsonl VALID=validation.jsonl OUT=runs/samsum examples/summarize.sh [more flags]
#
# The records have 'dialogue' and 'summary', as in SAMSum and DialogSum. SMALL=1 runs 40 steps on 2 CPU ranks.
# For larger models add any of: --lora-rank 4 --lora-alpha 32 --lora-dropout 0.1 --lora-targets q v,
# --optimizer adam8bit, --checkpoint-activations, --offload.
set -euo pipefail
: "${TRAIN:?}" "${VALID:?}" "${OUT:?}"

sizes="--dp 8 --fp16 --micro-batch-size 32 --global-batch-size 256 --eval-micro-batch-size 128 --train-epochs 10"
sizes+=" --max-target-length 128 --lr-decay-style cosine --lr-warmup-iters 250"
sizes+=" --eval-interval-epochs 1 --save-interval-epochs 1"
if [[ ${SMALL:-} ]]; then
    sizes="--dp 2 --device cpu --micro-batch-size 4 --global-batch-size 8 --eval-micro-batch-size 32 --train-iters 40"
    sizes+=" --max-target-length 64 --lr-decay-style constant --max-eval-examples 64"
fi

python -m megatron_lite finetune --load "${MODEL:-google-t5/t5-small}" --zero-stage 3 $sizes \
    --train-data "$TRAIN" --valid-data "$VALID" --source-field dialogue --target-field summary \
    --source-prefix "summarize: " --max-source-length 512 \
    --lr 1e-3 --weight-decay 0.1 --clip-grad 1.0 --seed 42 --metrics rouge --zero-shot-evaluation \
    --save "$OUT/checkpoints" --output-dir "$OUT" --metrics-file "$OUT/metrics.jsonl" "$@"

# An interrupted run saves and exits with 0 too, so the export is named after its step.
hf=$OUT/hf-$(ls "$OUT/checkpoints" | tail -n 1)
[[ -e $hf ]] || python -m megatron_lite convert --load "$OUT/checkpoints" --save "$hf" --to hf
