#!/usr/bin/env bash
# From a text file to a tuned SmolLM2-135M that transformers can load.
#
#   examples/tune_smollm2.sh my_text.txt out [more training flags, such as --tp 2 --pp 2]
#
# Paragraphs are the documents. Run it again to resume after an interruption.
set -euo pipefail
text=${1:?give a text file} out=${2:?give an output folder}
shift 2
model=HuggingFaceTB/SmolLM2-135M

mkdir -p "$out"
python - "$text" > "$out/text.jsonl" <<'PYTHON'
import json, re, sys
for paragraph in re.split(r"\n\s*\n", open(sys.argv[1], encoding="utf-8-sig").read()):
    print(json.dumps({"text": paragraph.strip()}))
PYTHON
python -m megatron_lite preprocess --input "$out/text.jsonl" --output-prefix "$out/corpus" --tokenizer $model --append-eod

python -m megatron_lite pretrain-llama --load $model --data-path "$out/corpus_text_document" --split 95,5,0 \
    --seq-length 256 --global-batch-size 4 --train-iters 20 --lr 5e-5 --lr-warmup-iters 2 --lr-decay-style cosine \
    --log-interval 1 --eval-interval 10 --eval-iters 2 \
    --save "$out/run" --save-interval 10 --save-total-limit 1 "$@"

# An interrupted run saves and exits with 0 too, so the export is named after its step.
step=$(ls "$out/run" | tail -n 1)
[[ -d $out/hf-$step ]] || python -m megatron_lite convert --load "$out/run" --save "$out/hf-$step" --to hf
