#!/usr/bin/env bash
# A whole pretraining recipe: Muon, a stable phase, a decay on a new mix, an average, and a score from the harness.
#
#   WEB=web.jsonl CURATED=curated.jsonl HELD_OUT=test.jsonl TOKENIZER=tokenizer.json OUT=runs/recipe \
#       examples/pretrain_recipe.sh [more training flags, such as --dp 8 --bf16 --fp8-format hybrid]
#
# Each file has a record with `text` on each line. The model is small enough for a CPU; MODEL names a preset instead.
# STEPS is the run's length, and TASKS='hellaswag piqa' adds tasks of the harness. It needs the lm-eval extra.
# SCORE_FLAGS='--tp 2' gives the scoring a layout. Run it again to resume after an interruption.
set -euo pipefail
: "${WEB:?}" "${CURATED:?}" "${HELD_OUT:?}" "${TOKENIZER:?}" "${OUT:?}"
steps=${STEPS:-200}
decay=$(((steps + 4) / 5))

if [[ ${MODEL:-} ]]; then
    job=(--model "$MODEL" --seq-length 4096 --global-batch-size 256 --lr 1e-3)
else
    job=(--num-layers 3 --hidden-size 96 --num-attention-heads 3 --ffn-hidden-size 256 --tie-embeddings
         --seq-length 128 --global-batch-size 16 --lr 1e-2)
fi

tokenize() {
    [[ -f $OUT/$2_text_document.idx ]] ||
        python -m megatron_lite preprocess --input "$1" --output-prefix "$OUT/$2" --tokenizer "$TOKENIZER" --append-eod
}
tokenize "$WEB" web
tokenize "$CURATED" curated
web=$OUT/web_text_document curated=$OUT/curated_text_document

# The last fifth decays the rate and reads mostly curated text. Three checkpoints of it are kept for the average.
python -m megatron_lite pretrain-llama "${job[@]}" --tokenizer "$TOKENIZER" --train-iters "$steps" \
    --optimizer muon --weight-decay 0.1 --adam-beta2 0.95 --z-loss-coeff 1e-5 --skip-outlier-sigmas 6 \
    --lr-warmup-iters $((steps / 20)) --lr-decay-style WSD --lr-wsd-decay-iters "$decay" --lr-wsd-decay-style minus_sqrt \
    --data-path 0.9 "$web" 0.1 "$curated" --data-schedule "$((steps - decay)):" 0.3 "$web" 0.7 "$curated" --eval-iters 0 \
    --save "$OUT/checkpoints" --save-interval $(((decay + 3) / 4)) --save-total-limit 3 \
    --metrics-file "$OUT/metrics.jsonl" "$@"

# An interrupted run saves and exits with 0 too.
[[ -d $OUT/checkpoints/$(printf 'step-%08d' "$steps") ]] || exit 0
average=$OUT/average-$steps
[[ -d $average ]] || python -m megatron_lite convert --average "$OUT"/checkpoints/step-* --save "$average" --to native

mkdir -p "$OUT/tasks"
cp "$HELD_OUT" "$OUT/tasks/held_out.jsonl"
cat > "$OUT/tasks/held_out.yaml" <<TASK
task: held_out
dataset_path: json
dataset_kwargs:
  data_files:
    test: |-
      $OUT/tasks/held_out.jsonl
test_split: test
output_type: loglikelihood_rolling
doc_to_text: ""
doc_to_target: text
metric_list: [{metric: bits_per_byte}]
TASK
read -ra scoring <<< "--tasks held_out ${TASKS:-} ${SCORE_FLAGS:-}"
python -m megatron_lite score --load "$average" "${scoring[@]}" --include-path "$OUT/tasks" --output "$OUT/scores.json"
