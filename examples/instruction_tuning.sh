#!/usr/bin/env bash
# Tunes Flan-T5-XXL on many extraction tasks at once, on 8 GPUs under ZeRO-3.
#
#   DATA=data TASKS=configs INSTRUCTIONS=instructions.json OUT=runs/uie examples/instruction_tuning.sh [more flags]
#
# docs/instruction-tasks.md describes the three inputs, and examples/conll_to_tasks.py makes them from CoNLL files.
# SMALL=1 runs flan-t5-small on 2 CPU ranks.
set -euo pipefail
: "${DATA:?}" "${TASKS:?}" "${INSTRUCTIONS:?}" "${OUT:?}"

model=google/flan-t5-xxl
sizes="--dp 8 --bf16 --micro-batch-size 2 --global-batch-size 256 --eval-micro-batch-size 16 --train-epochs 5 --lr 1e-5"
sizes+=" --checkpoint-activations --log-interval 500 --save-interval 1000"
if [[ ${SMALL:-} ]]; then
    model=google/flan-t5-small
    sizes="--dp 2 --device cpu --micro-batch-size 8 --global-batch-size 16 --eval-micro-batch-size 100"
    sizes+=" --train-iters 100 --lr 1e-3"
fi

python -m megatron_lite finetune --load "${MODEL:-$model}" --zero-stage 3 $sizes --lr-decay-style constant \
    --data-dir "$DATA" --task-config-dir "$TASKS" --instruction-file "$INSTRUCTIONS" --instruction-strategy single \
    --add-task-name --add-dataset-name --max-num-instances-per-task 10000 --max-num-instances-per-eval-task 200 \
    --max-source-length 512 --max-target-length 50 --metrics f1 exact_match --zero-shot-evaluation \
    --save "$OUT/checkpoints" --output-dir "$OUT" --input-record-file "$OUT/inputs.jsonl" \
    --metrics-file "$OUT/metrics.jsonl" "$@"
