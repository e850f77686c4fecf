#!/usr/bin/env bash
# Trains straight from JSON Lines on 8 ranks: ZeRO-3 over DP 2, TP 2 and ring attention over CP 2.
#
#   DATA=books.jsonl TOKENIZER=tokenizer.model OUT=runs/long examples/long_context.sh [more flags]
#
# That is a small model from random weights, which a CPU manages. With LOAD=MODEL it instead stretches a Llama 7B to
# 131,072 tokens on 8 GPUs. FIELDS='[question+context],answer' trains on the answers alone.
set -euo pipefail
: "${DATA:?}" "${OUT:?}"

if [[ ${LOAD:-} ]]; then
    job=(--load "$LOAD" --finetune --seq-length 131072 --rope-theta 10000000 --global-batch-size 32
         --tp 2 --cp 4 --checkpoint-activations --mlp-chunk-size 8192 --lr 4e-5)
else
    job=(--num-layers 2 --hidden-size 256 --ffn-hidden-size 256 --num-attention-heads 2 --norm-epsilon 1e-6 --fp32
         --tokenizer "${TOKENIZER:?}" --seq-length 1024 --global-batch-size 8 --tp 2 --cp 2 --dp 2 --lr 8e-5)
fi

python -m megatron_lite pretrain-llama "${job[@]}" --zero-stage 3 --seed 42 \
    --train-data "$DATA" --fields "${FIELDS:-text}" --eval-iters 0 --train-iters 200 \
    --lr-warmup-iters 5 --lr-decay-style constant --adam-beta2 0.95 --weight-decay 0.1 \
    --save "$OUT/checkpoints" --save-interval 5 --save-total-limit 1 --save-milestone-interval 10 \
    --log-interval 1 --metrics-file "$OUT/metrics.jsonl" "$@"
