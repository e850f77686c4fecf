"""pretrain_t5.py: its samples, its runs, and a trimmed vocabulary."""

import json
from collections import Counter

import numpy as np
import pytest
import torch
import transformers

from examples.trim_vocabulary import trim
from megatron_lite.checkpoint.loading import open_model
from megatron_lite.checkpoint.run_folder import saved_steps
from megatron_lite.config.span_corruption import SpanCorruptionConfig, SpanCounts
from megatron_lite.data.pretrain.span_corruption import SpanCorruptionDataset, sentinel_ids
from megatron_lite.data.samples import MockSamples
from megatron_lite.data.tokenizers.tokenizer import load_tokenizer
from tests.commands import assert_same_state, column, read_metrics, refusal, run
from tests.reference import load_model

TINY = "--model t5-tiny --device cpu --seq-length 24 --global-batch-size 4 --log-interval 1 --eval-iters 2 --lr 3e-3"


@pytest.mark.parametrize(("length", "window", "target"), [(128, 141, 29), (512, 568, 114), (1024, 1137, 229)])
def test_lengths_are_t5s(length, window, target):
    counts = SpanCorruptionConfig().counts(length)
    assert (counts.window, counts.source_length, counts.target_length) == (window, length, target)


@pytest.mark.parametrize("seed", range(20))
def test_source_and_target_together_are_the_window(seed):
    draw = np.random.default_rng(seed)
    config = SpanCorruptionConfig(noise_density=draw.uniform(0.01, 0.9), mean_noise_span_length=draw.uniform(1, 9))
    counts = config.counts(int(draw.integers(3, 200)))
    windows, sentinels = MockSamples(counts.window, 50, seed), tuple(range(999, 999 - counts.spans, -1))
    samples = SpanCorruptionDataset(windows, counts, sentinels, 77, seed)
    batch = samples.batch([9, 4])
    source, target = batch["source"][1].tolist(), batch["labels"][1].tolist()
    assert source.pop() == target.pop() == 77 and source[0] < 50 and source[-1] == sentinels[-1]
    assert [token for token in source if token > 99] == [token for token in target if token > 99] == list(sentinels)
    spans = {span[0]: span[1:].tolist() for span in np.split(target, np.flatnonzero(np.array(target) > 99))[1:]}
    assert all(spans.values()) and sum(map(len, spans.values())) == counts.noise
    assert [each for token in source for each in spans.get(token, [token])] == windows.batch([4])["tokens"][0].tolist()
    assert np.array_equal(samples.batch([4])["source"][0], batch["source"][1])


def test_every_mask_is_as_likely():
    samples = SpanCorruptionDataset(MockSamples(7, 1, 0), SpanCounts(7, 3, 2), (9, 8), 5, 0)
    batch = samples.batch(range(1200))
    masks = Counter(map(bytes, np.hstack([batch["source"], batch["labels"]])))
    assert len(masks) == 3 * 2 and all(150 < count < 250 for count in masks.values())


def test_sentinels_are_the_tokenizers_and_not_the_padding_rows():
    assert sentinel_ids(load_tokenizer("google-t5/t5-small"), 32128, 2) == (32099, 32098)


def test_a_resume_is_exact_and_another_layout_follows_it(corpus, tmp_path):
    flags = f"{TINY} {corpus} --train-iters 6"
    run("pretrain-t5", f"{flags} --save {tmp_path}/whole --metrics-file {tmp_path}/whole.jsonl")
    for _ in range(2):
        run("pretrain-t5", f"{flags} --save {tmp_path}/parts --exit-interval 3")
    assert_same_state(tmp_path / "parts", tmp_path / "whole")
    other = f"--load {tmp_path}/parts/step-00000003 --tp 2 --pp 2 --metrics-file {tmp_path}/other.jsonl"
    run("pretrain-t5", f"{flags} {other}")
    expected = column(read_metrics(tmp_path / "whole.jsonl"), "loss")[3:]
    assert column(read_metrics(tmp_path / "other.jsonl"), "loss") == pytest.approx(expected, rel=1e-4)


def test_epochs_set_length_evaluation_and_saving_and_the_best_stay(corpus, tmp_path):
    shares = "--train-epochs 1 --eval-interval-epochs 0.2 --save-interval-epochs 0.2 --split 1,9"
    keep = f"--save {tmp_path} --save-total-limit 3 --metric-for-best-model val_loss"
    run(
        "pretrain-t5",
        f"{TINY} {corpus} {shares} {keep} --global-batch-size 16 --micro-batch-size 16 --metrics-file {tmp_path}/m",
    )
    last = read_metrics(tmp_path / "m")[-1]["step"]
    losses = {row["step"]: row["valid_loss"] for row in read_metrics(tmp_path / "m", "valid_loss")}
    assert list(losses) == [*range(last // 5, last, last // 5), last]
    assert saved_steps(tmp_path) == sorted([last, *sorted(set(losses) - {last}, key=losses.get)[:2]])


def test_a_trimmed_model_keeps_its_rows_and_exports_with_its_tokenizer(tmp_path):
    name, text = "google/flan-t5-small", "The tern reached Oslo before the winter storms began."
    (tmp_path / "text.jsonl").write_text(json.dumps({"text": text}))
    trim(name, f"{tmp_path}/text.jsonl", tmp_path / "new")
    flags = f"--load {name} --tokenizer {tmp_path}/new --keep-tokens {tmp_path}/new/keep_tokens.json"
    short = "--mock-data --seq-length 8 --global-batch-size 1 --train-iters 1 --eval-iters 0 --lr 0 --device cpu --tp 2"
    for _ in range(2):  # the second finds its model trimmed already
        run("pretrain-t5", f"{flags} {short} --save {tmp_path}/run --no-save-optim")
    run("pretrain-t5", f"--model t5-tiny --tokenizer {name} {short} --save {tmp_path}/untrimmed")
    assert "was not trimmed" in refusal("pretrain-t5", f"{flags} {short} --save {tmp_path}/untrimmed")
    run("convert", f"--load {tmp_path}/run --save {tmp_path}/hf --to hf")
    kept = json.loads((tmp_path / "new/keep_tokens.json").read_text())
    model, whole = load_model(tmp_path / "hf"), open_model(name).weights
    assert model.shared.weight.equal(whole.read("shared.weight")[kept])
    assert model.lm_head.weight.equal(whole.read("lm_head.weight")[kept])
    new, old = (transformers.AutoTokenizer.from_pretrained(each) for each in (tmp_path / "hf", name))
    masked = text.replace("Oslo", "<extra_id_0>")
    assert len(new) == len(kept) and torch.tensor(kept)[new(masked).input_ids].tolist() == old(masked).input_ids
    for wrong, expected in (
        ([*kept[:5], kept[6], kept[5], *kept[7:]], "do not belong together"),
        (kept[:-1], "ids, but --tokenizer has"),
        ([*kept[:-1], 99999], "the model has 32128 tokens"),
        ({"ids": kept}, "JSON array"),
    ):
        (tmp_path / "new/keep_tokens.json").write_text(json.dumps(wrong))
        assert expected in refusal("pretrain-t5", f"{flags} {short}")
