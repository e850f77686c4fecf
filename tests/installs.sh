#!/usr/bin/env bash
# Installs the package without extras from a wheel, an sdist and a git URL, and uses each outside the
# checkout, with no compiler on PATH.
set -euo pipefail
checkout=$(cd "$(dirname "$0")/.." && pwd) scratch=$(mktemp -d)
trap 'rm -rf "$scratch"' EXIT
"${PYTHON:-python3}" -m venv "$scratch/env"
bin=$scratch/env/bin
"$bin/pip" install --quiet torch==2.13.0 build
"$bin/python" -m build --outdir "$scratch/dist" "$checkout" > "$scratch/build.log" 2>&1 || { cat "$scratch/build.log"; exit 1; }

# A repository of its own, so that uncommitted changes are checked too.
git init --quiet "$scratch/repository"
git -C "$scratch/repository" --work-tree "$checkout" add --all
git -C "$scratch/repository" -c user.name=test -c user.email=test@localhost commit --quiet --message "The working tree"

lite() { PATH=$bin megatron-lite "$@"; }

for source in "$scratch"/dist/*.whl "$scratch"/dist/*.tar.gz "git+file://$scratch/repository"; do
    echo "== $source"
    cd "$(mktemp -d -p "$scratch")"
    "$bin/pip" install --quiet "$source"
    test -e "$scratch"/env/lib/*/site-packages/megatron_lite/py.typed
    for number in {1..40}; do
        echo "{\"text\": \"Line $number is here.\", \"source\": \"Say $number\", \"target\": \"$number\"}"
    done > text.jsonl
    lite preprocess --input text.jsonl --output-prefix corpus --tokenizer google-t5/t5-small --append-eod
    short="--data-path corpus_text_document --tokenizer google-t5/t5-small --seq-length 8 --train-iters 2 --device cpu"
    lite pretrain-llama $short --tp 2 --save llama
    lite pretrain-t5 $short --save t5
    lite finetune --load t5 --finetune --train-data text.jsonl --train-iters 1 --device cpu --save tuned
    lite convert --load tuned --save exported --to hf
    lite generate --load exported --prompt "Say 7" --max-target-length 2 --device cpu
    if lite pretrain-llama --deepspeed 2> refusal; then exit 1; fi
    grep -F 'megatron_lite[deepspeed]' refusal
    "$bin/pip" uninstall --quiet --yes megatron_lite
done
echo "All three installations work."
