"""Training straight from records, with loss masks; and blends as training sees them."""

import json
import os

import numpy as np
import pytest
import sentencepiece

from megatron_lite.config.data import DataConfig
from megatron_lite.data.indexed.dataset import IndexedDataset
from megatron_lite.data.pretrain.splits import open_datasets
from megatron_lite.data.samples import IGNORED_LABEL
from tests.commands import SMALL, column, pretrain, read_metrics, refusal, run
from tests.data.corpora import write_lengths

FIELDS = "'[question+context],<|bos|>,answer'"


@pytest.fixture
def text(corpus, tmp_path):
    """Flags, the records, and the tokenizer."""
    records = [
        {"question": f"What is {n}?", "context": "Objects have a type.", "answer": "x " * (1 + n % 5)}
        for n in range(40)
    ]
    (tmp_path / "qa.jsonl").write_text("".join(json.dumps(record) + "\n" for record in records))
    tokenizer = corpus.split()[-1]
    return f"--tokenizer {tokenizer} --fields {FIELDS}", records, sentencepiece.SentencePieceProcessor(tokenizer)


def test_masks_are_stored_and_follow_their_tokens(text, tmp_path):
    flags, records, pieces = text
    run("preprocess", f"{flags} --input {tmp_path}/qa.jsonl --output-prefix {tmp_path}/qa")
    prefix = f"{tmp_path}/qa_fields_document"
    tokens, masks = IndexedDataset(prefix), IndexedDataset(f"{prefix}.mask")
    for number, record in enumerate(records):
        prompt = [pieces.bos_id(), *pieces.encode(f"{record['question']} {record['context']}")]
        answer = [pieces.bos_id(), *pieces.encode(record["answer"]), pieces.eos_id()]
        assert tokens[number].tolist() == prompt + answer
        assert masks[number].tolist() == [0] * len(prompt) + [1] * len(answer)
    run("merge", f"--input {prefix} {prefix} --output-prefix {tmp_path}/twice")
    answer_ids = {pieces.bos_id(), pieces.eos_id(), *pieces.encode("x x")}
    for order in ("native", "megatron"):
        train = open_datasets(
            DataConfig(data_path=(f"{tmp_path}/twice",), split="1", data_order=order), 16, 1024, 3
        ).train
        assert set(train.batch(range(2 * train.per_epoch))["labels"].flat) == answer_ids | {IGNORED_LABEL}
    os.unlink(f"{prefix}.mask.idx")
    assert ".mask.idx" in refusal("pretrain-llama", f"{SMALL} --data-path {prefix} --vocab-size 1024")


def test_text_trains_like_its_token_files_under_any_layout_and_across_a_resume(text, tmp_path):
    flags = f"{SMALL} --train-iters 4 --split 9,1 --reset-attention-mask --reset-position-ids"
    run("preprocess", f"{text[0]} --input {tmp_path}/qa.jsonl --output-prefix {tmp_path}/qa")
    stored = pretrain(f"{flags} --data-path {tmp_path}/qa_fields_document --vocab-size 1024", tmp_path / "a")
    flags += f" {text[0]} --train-data {tmp_path}/qa.jsonl --data-cache-path {tmp_path}/cache"
    for layout in ("--cp 2 --dp 2", "--pp 2"):
        direct = pretrain(f"{flags} {layout} --save {tmp_path}/run --exit-interval 2", tmp_path / "b")
    assert column(direct, "loss") == pytest.approx(column(stored, "loss"), rel=1e-5)
    assert len(list(tmp_path.glob("cache/*/"))) == 1
    (tmp_path / "qa.jsonl").write_text('{"question": "new data under an old name"}\n')
    assert "has no key 'context'" in refusal("pretrain-llama", flags)
    assert "has the element '[a'" in refusal("pretrain-llama", f"{flags} --fields [a,b]")


def test_each_validation_source_has_its_own_loss(text, corpus, tmp_path):
    run("preprocess", f"{text[0]} --input {tmp_path}/qa.jsonl --output-prefix {tmp_path}/qa")
    sample, qa = corpus.split()[1], f"{tmp_path}/qa_fields_document"
    flags = f"{SMALL} --vocab-size 1024 --train-iters 0 --train-data-path {sample}"
    pretrain(f"{flags} --valid-data-path 1 {sample} 1 {qa} --eval-iters 4", tmp_path / "both")
    pretrain(f"{flags} --valid-data-path {qa} --eval-iters 2", tmp_path / "one")
    (both,), (one,) = (read_metrics(tmp_path / name, "valid_loss") for name in ("both", "one"))
    assert both["valid_loss/qa_fields"] == one["valid_loss"] != both["valid_loss/sample"]


def test_ranks_share_the_sample_index_of_token_files_and_resume_on_it(tmp_path):
    prefix = write_lengths(tmp_path / "large", np.arange(2_000_000) % 2)
    flags = f"{SMALL} --vocab-size 60000 --data-path {prefix} --train-iters 2 --eval-iters 0"
    expected = pretrain(f"{flags} --data-cache-path {prefix}.bin/unusable", tmp_path / "private")
    flags += f" --data-cache-path {tmp_path}/cache --save {tmp_path}/run --exit-interval 1"
    pretrain(f"{flags} --dp 2", tmp_path / "shared")
    (index,) = tmp_path.glob("cache/index-*")
    built = index.stat().st_mtime_ns
    shared = pretrain(f"{flags} --pp 2", tmp_path / "shared")
    assert column(shared, "loss") == pytest.approx(column(expected, "loss"), rel=1e-5)
    assert index.stat().st_mtime_ns == built
