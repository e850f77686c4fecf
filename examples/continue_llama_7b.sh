#!/usr/bin/env bash
# Continues Llama 7B on 8 GPUs, with the flags and the JSON of a Megatron-DeepSpeed script left as they were.
#
#   LOAD=llama-7b TOKENIZER=llama-7b DATA=corpus_text_document OUT=runs/7b examples/continue_llama_7b.sh [more flags]
#
# LOAD is a Hugging Face model, a checkpoint of ours, or Megatron-DeepSpeed's global_step folders.
# SMALL=1 rehearses on a CPU, with a tiny model that starts from random weights if there is no LOAD.
set -euo pipefail
: "${TOKENIZER:?}" "${DATA:?}" "${OUT:?}"

layers=32 hidden=4096 ffn=11008 heads=32 length=2048 batch=128 samples=9437184 decay=8437120 warmup=64
interval=256 eval_iters=32 backend=nccl engine=--deepspeed
if [[ ${SMALL:-} ]]; then
    layers=4 hidden=32 ffn=88 heads=4 length=32 batch=8 samples=64 decay=56 warmup=4 interval=2 eval_iters=1 backend=gloo
    engine=  # DeepSpeed refuses fp16 on most CPUs. The native engine reads the same JSON and computes the same.
else
    : "${LOAD:?}"
fi

mkdir -p "$OUT"
cat > "$OUT/deepspeed.json" <<JSON
{
  "train_micro_batch_size_per_gpu": 1,
  "train_batch_size": $batch,
  "gradient_clipping": 1.0,
  "zero_optimization": {"stage": 1},
  "fp16": {
    "enabled": true, "loss_scale": 0, "initial_scale_power": 12,
    "loss_scale_window": 500, "hysteresis": 2, "min_loss_scale": 1
  },
  "checkpoint": {"load_universal": false},
  "steps_per_print": 2000,
  "wall_clock_breakdown": false
}
JSON

${PRETRAIN:-python -m megatron_lite pretrain-llama} \
    --tensor-model-parallel-size 2 --pipeline-model-parallel-size 4 \
    --num-layers $layers --hidden-size $hidden --ffn-hidden-size $ffn --num-attention-heads $heads \
    --seq-length $length --max-position-embeddings $length \
    --micro-batch-size 1 --global-batch-size $batch --train-samples $samples \
    --optimizer adam --optimizer-split-size 1 --adam-beta1 0.9 --adam-beta2 0.95 --adam-eps 1e-8 \
    --weight-decay 0.1 --clip-grad 1.0 \
    --lr 6e-5 --min-lr 6e-6 --lr-decay-style cosine --lr-decay-samples $decay --lr-warmup-samples $warmup \
    --fp16 --loss-scale 12 --init-method-std 0.0048 --seed 42 \
    --checkpoint-activations --deepspeed-activation-checkpointing \
    --tokenizer-type PretrainedFromHF --vocab-file "$TOKENIZER" --pad-vocab-size-to 32128 --data-path "$DATA" \
    ${LOAD:+--load "$LOAD" --finetune} \
    --save "$OUT/checkpoints" --save-interval $interval --save-total-limit 2 --metric-for-best-model "lm loss" \
    --eval-interval $interval --eval-iters $eval_iters --exit-duration-in-mins 99999999 --log-interval 1 \
    --tensorboard-dir "$OUT/tensorboard" --tensorboard-queue-size 5 \
    --log-timers-to-tensorboard --log-batch-size-to-tensorboard --log-validation-ppl-to-tensorboard \
    --distributed-backend $backend $engine --deepspeed_config "$OUT/deepspeed.json" --zero-stage 1 "$@"
