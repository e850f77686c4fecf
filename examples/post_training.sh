#!/usr/bin/env bash
# Takes the base model SmolLM2-135M through chats with tools, then DPO, to a folder that transformers can load.
#
#   OUT=runs/tools examples/post_training.sh [more flags for both stages, such as --dp 2]
#
# Without CHATS, PAIRS and HELD_OUT_PAIRS, it makes up a few records that a CPU can train on.
# Run it again to resume after an interruption.
set -euo pipefail
: "${OUT:?}"
here=$(dirname "$0")

if [[ -z ${CHATS:-}${PAIRS:-}${HELD_OUT_PAIRS:-} ]]; then
    python "$here/make_tool_chats.py" "$OUT/data"
    CHATS=$OUT/data/chats.jsonl PAIRS=$OUT/data/pairs.jsonl HELD_OUT_PAIRS=$OUT/data/held_out_pairs.jsonl
fi
: "${CHATS:?}" "${PAIRS:?}" "${HELD_OUT_PAIRS:?}"
both="--max-source-length 2048 --max-target-length 1024 --micro-batch-size 4 --global-batch-size 8 --train-epochs 1"
both+=" --lr-decay-style linear --log-interval 1"

# A stage that is interrupted saves and exits with 0 too. Only one that has reached its end has scored the test data.
has_ended() { grep -qs test_loss "$1"; }

python -m megatron_lite finetune --load "${MODEL:-HuggingFaceTB/SmolLM2-135M}" $both --lr 2e-4 \
    --chat-template "$here/chatml_with_tools.jinja" --train-data "$CHATS" --test-data "$CHATS" --max-eval-examples 8 \
    --save "$OUT/sft" --metrics-file "$OUT/sft.jsonl" "$@"
has_ended "$OUT/sft.jsonl" || exit 0

# The template travels with the model. The reference is that model, before DPO's first step.
# The rate suits a few steps on made-up pairs. Real preferences want DPO_LR=1e-6 or so.
python -m megatron_lite finetune --load "$OUT/sft" --finetune --objective dpo $both --lr "${DPO_LR:-1e-4}" \
    --dpo-loss-type sigmoid sft --dpo-loss-weights 1 0.5 \
    --train-data "$PAIRS" --valid-data "$HELD_OUT_PAIRS" --zero-shot-evaluation \
    --save "$OUT/dpo" --metrics-file "$OUT/dpo.jsonl" "$@"

hf=$OUT/hf-$(ls "$OUT/dpo" | tail -n 1)
[[ -e $hf ]] || python -m megatron_lite convert --load "$OUT/dpo" --save "$hf" --to hf
