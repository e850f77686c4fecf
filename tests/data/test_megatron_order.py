"""--data-order megatron and the document flags, against the datasets that megatron-core builds."""

import random
import warnings
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from hypothesis import example, given, reject
from hypothesis import strategies as st

from megatron_lite.config.data import DataConfig
from megatron_lite.data.pretrain.splits import open_datasets
from megatron_lite.data.samples import IGNORED_LABEL
from megatron_lite.utils.errors import UserError
from tests.data.corpora import numbered_documents, seeded, write_corpus

with warnings.catch_warnings():
    warnings.simplefilter("ignore")  # about the GPU libraries that it lacks
    pytest.importorskip("megatron.core")
    from megatron.core.datasets.blended_megatron_dataset_builder import BlendedMegatronDatasetBuilder
    from megatron.core.datasets.gpt_dataset import GPTDataset, GPTDatasetConfig

VOCAB_SIZE, EOD = 60_000, 0
FLAGS = ("reset_attention_mask", "reset_position_ids", "eod_mask_loss")
weight = st.sampled_from([0.1, 0.2, 0.3, 0.7, 1.0, 3.0]) | st.floats(0.05, 10)


def write_corpora(folder, count, seed):
    rng = random.Random(seed)
    lengths = [[rng.randint(1, 12) for _ in range(rng.randint(15, 30))] for _ in range(count)]
    return [write_corpus(folder / str(n), numbered_documents(lengths[n], 1000 * n)) for n in range(count)]


def build_theirs(samples, seq_length, seed, **settings):
    tokenizer = SimpleNamespace(vocab_size=VOCAB_SIZE, eod=EOD, unique_identifiers={})
    settings = dict.fromkeys(FLAGS, False) | settings
    config = GPTDatasetConfig(random_seed=seed, sequence_length=seq_length, tokenizer=tokenizer, **settings)
    return BlendedMegatronDatasetBuilder(GPTDataset, [samples, 0, 0], lambda: True, config).build()[0]


def stacked(dataset, count, name):
    return torch.stack([dataset[position][name] for position in range(count)]).numpy()


@seeded
@given(st.lists(weight, min_size=1, max_size=5), st.booleans(), st.booleans(), st.integers(1, 400), st.integers(0, 99))
@example([1.0], True, False, 199, 0)
@example([0.1, 0.2, 0.3, 0.3, 0.1], True, False, 400, 0)
def test_the_samples_are_megatrons(tmp_path_factory, weights, is_weighted, is_separate, samples, seed):
    prefixes, seq_length = write_corpora(tmp_path_factory.mktemp("order"), len(weights), seed), 2 + seed % 7
    pairs = zip(weights, prefixes, strict=True)
    path = tuple(str(word) for pair in pairs for word in pair) if is_weighted else tuple(prefixes)
    blend = (prefixes, weights if is_weighted else None)
    ours = {"train_data_path": path} if is_separate else {"data_path": path, "split": "9,1,0"}
    settings = {"blend_per_split": [blend, None, None]} if is_separate else {"blend": blend, "split": "9,1,0"}
    config = DataConfig(data_order="megatron", **ours)
    if not is_weighted and len(prefixes) > 1:  # Megatron ends such a blend after one epoch
        data = open_datasets(config, seq_length, VOCAB_SIZE, seed)
        samples = min(samples, data.train.per_epoch)
        if not (is_separate or len(data.valid_sources) == len(prefixes)):  # and refuses it if a split is empty
            reject()
    # Megatron refuses a blend that takes more from a source than it built, and then has no order to compare.
    try:
        theirs = build_theirs(samples, seq_length, seed, **settings)
    except IndexError:
        reject()
    batch = open_datasets(config, seq_length, VOCAB_SIZE, seed, train_samples=samples).train.batch(range(samples))
    for name in ("tokens", "labels"):
        assert batch[name].tolist() == stacked(theirs, samples, name).tolist()


def test_every_length_of_a_run_of_up_to_three_epochs(tmp_path):
    (prefix,) = write_corpora(tmp_path, 1, seed=0)
    for is_weighted in (False, True):
        config = DataConfig(data_path=("1", prefix) if is_weighted else (prefix,), split="1", data_order="megatron")
        for samples in range(1, 3 * open_datasets(config, 8, VOCAB_SIZE, 7).train.per_epoch):
            ours = open_datasets(config, 8, VOCAB_SIZE, 7, train_samples=samples).train.batch(range(samples))
            theirs = build_theirs(samples, 8, 7, blend=([prefix], [1.0] if is_weighted else None), split="1")
            assert ours["tokens"].tolist() == stacked(theirs, samples, "tokens").tolist()


@pytest.mark.parametrize("flags", [(), *((flag,) for flag in FLAGS), FLAGS])
def test_masks_and_positions_are_megatrons(tmp_path, flags):
    rng, chosen = random.Random(0), dict.fromkeys(flags, True)
    prefix = write_corpus(tmp_path / "c", [[*range(1, rng.randint(1, 12)), EOD] for _ in range(60)])
    config = DataConfig(data_path=(prefix,), split="1", data_order="megatron", eod_id=EOD, **chosen)
    ours = open_datasets(config, 9, VOCAB_SIZE, 3, train_samples=40).train.batch(range(40))
    theirs = build_theirs(40, 9, 3, blend=([prefix], None), split="1", **chosen)

    assert ("documents" in ours, "positions" in ours) == (FLAGS[0] in flags, FLAGS[1] in flags)
    assert {(array.dtype.name, array.shape) for array in ours.values()} == {("int64", (40, 9))}
    labels = np.where(stacked(theirs, 40, "loss_mask"), stacked(theirs, 40, "labels"), IGNORED_LABEL)
    assert np.array_equal(ours["labels"], labels)
    assert np.all(ours.get("positions", np.arange(9)) == stacked(theirs, 40, "position_ids"))
    documents = ours.get("documents", np.zeros((40, 9)))
    assert not documents[:, 0].any() and set(np.diff(documents).flat) <= {0, 1}
    visible = np.tril(documents[:, :, None] == documents[:, None, :])
    assert np.array_equal(visible, ~stacked(theirs, 40, "attention_mask")[:, 0])


def test_what_the_order_changes_and_what_it_leaves(tmp_path):
    prefixes = tuple(write_corpora(tmp_path, 2, seed=0))
    native = open_datasets(DataConfig(data_path=prefixes, split="3,1"), 4, VOCAB_SIZE, 0, train_samples=999)
    config = DataConfig(data_path=prefixes, split="3,1", data_order="megatron")
    short, long = (open_datasets(config, 4, VOCAB_SIZE, 0, train_samples=samples) for samples in (None, 999))
    assert native.train.per_epoch == short.train.per_epoch == long.train.per_epoch
    assert np.array_equal(native.valid.batch(range(5))["tokens"], long.valid.batch(range(5))["tokens"])
    assert len({native.fingerprint, short.fingerprint, long.fingerprint}) == 3
    assert short.notices == [] and "This run is longer" in long.notices[0]
    assert long.train.batch([998])["tokens"].shape == (1, 4)
    with pytest.raises(UserError, match="--seed below"):
        open_datasets(config, 4, VOCAB_SIZE, 2**32)
