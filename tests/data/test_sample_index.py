"""The sample index: its order, and its files in the cache."""

import errno
import hashlib
import os
import shutil
import signal
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from megatron_lite.config.data import DataConfig
from megatron_lite.data import _native
from megatron_lite.data.indexed import cache, index_cache
from megatron_lite.data.pretrain import sample_index
from megatron_lite.data.pretrain.splits import open_datasets
from megatron_lite.utils.errors import UserError
from tests.data.corpora import seeded, write_lengths

# Digests of `read_all_over`, and fingerprints, as the code of release 0.1.0 computes them.
RELEASED = {
    ("native", "small"): ("fd1f721d4b1db5eb", "371c12cedbbf8184"),
    ("native", "large"): ("1eb78a8630c3033e", "3bbb9c2238a809f9"),
    ("native", "blend"): ("7fe1b7781b383fc8", "831f90c2a16a120d"),
    ("megatron", "small"): ("6cc9e4bef1abc61d", "0f02b923ada0f4ce"),
    ("megatron", "large"): ("720413273037b670", "db265cafdd62a062"),
    ("megatron", "blend"): ("55c706bc9c9a648a", "f2465eefaea2e60e"),
}


def uneven(count):
    return np.arange(count) ** 2 % 11


def read_all_over(config):
    length = 21 * open_datasets(config, 50, 60_000, 1234).train.per_epoch // 10
    data, digest = open_datasets(config, 50, 60_000, 1234, train_samples=length), hashlib.sha256()
    positions = (range(0, length, length // 97), range(0, 2000, 7), range(9))
    for samples, wanted in zip((data.train, data.valid, data.test), positions, strict=True):
        batch = samples.batch(wanted)
        digest.update(batch["tokens"].tobytes() + batch["labels"].tobytes())
    return digest.hexdigest()[:16], data.fingerprint


@pytest.fixture(scope="module")
def paths(tmp_path_factory):
    folder = tmp_path_factory.mktemp("released")
    large, small = write_lengths(folder / "large", uneven(2_500_000)), write_lengths(folder / "small", uneven(3000))
    yield {"small": (small,), "large": (large,), "blend": ("3", large, "1", small)}
    shutil.rmtree(folder)


@pytest.mark.parametrize(("order", "name"), RELEASED)
def test_the_order_is_that_of_release_0_1_0(paths, tmp_path, order, name):
    config = DataConfig(data_path=paths[name], split="90,9,1", data_order=order, data_cache_path=str(tmp_path))
    assert read_all_over(config) == RELEASED[order, name]
    assert bool(os.listdir(tmp_path)) == (name != "small")
    shutil.rmtree(tmp_path)


def stored_shuffle(parts, draws, block_bits, item_bytes):
    table, pieces = _native.ShuffleTable(sum(parts), item_bytes, 5), []
    with tempfile.TemporaryFile() as scratch:
        table.write(parts, draws, None, block_bits, scratch.fileno(), pieces.append)
    return table.items(np.frombuffer(b"".join(pieces), np.uint8), range(sum(parts)))


@seeded
@given(st.integers(0, 700), st.integers(0, 70), st.integers(0, 10), st.integers(0, 2**32 - 1), st.sampled_from([4, 8]))
def test_a_shuffle_in_blocks_equals_the_plain_one(count, more, block_bits, seed, item_bytes):
    ours = stored_shuffle([count], _native.Draws.split_mix(seed), block_bits, item_bytes)
    assert ours == _native.shuffled_range(0, count, seed).tolist()
    generator, expected = np.random.RandomState(seed), np.arange(count + more)
    for part in np.split(expected, [count]):
        generator.shuffle(part)
    assert stored_shuffle([count, more], _native.Draws.numpy(seed), block_bits, item_bytes) == expected.tolist()


def test_megatrons_blend_answers_for_positions_that_it_no_longer_keeps():
    blend, fresh = _native.GreedyBlend([0.3, 0.7]), _native.GreedyBlend([0.3, 0.7])
    positions = [5, 2**21, 2**21 + 1, 3 * 2**20 - 1]
    expected = [fresh.locate(position) for position in positions]
    assert [blend.locate(position) for position in reversed(positions)] == expected[::-1]


class Corpus:
    """A corpus with its cache, in which an index of a few thousand documents counts as large."""

    def __init__(self, folder):
        self.prefix, self.cache = write_lengths(folder / "c", uneven(3000)), folder / "cache"

    def open(self, seed=0, **flags):
        flags = {"data_path": (self.prefix,), "split": "9,1", "data_cache_path": str(self.cache)} | flags
        return open_datasets(DataConfig(**flags), 20, 60_000, seed).train

    def epoch(self, samples=None, **flags):
        samples = samples or self.open(**flags)
        return samples.batch(range(samples.per_epoch))["tokens"].tolist()

    def epoch_without_cache(self, **flags):
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(index_cache, "_PRIVATE_BYTES", 1 << 30)
            return self.epoch(**flags)

    def entries(self):
        return sorted(path.name.split("-")[0] for path in self.cache.iterdir())


@pytest.fixture
def corpus(tmp_path, monkeypatch):
    monkeypatch.setattr(index_cache, "_PRIVATE_BYTES", 0)
    monkeypatch.setattr(sample_index, "_LEAST_BLOCK_BITS", 8)
    return Corpus(tmp_path)


@pytest.fixture
def builds(monkeypatch):
    """The shuffle of each index that is built."""
    shuffles, build = [], sample_index._build
    monkeypatch.setattr(sample_index, "_build", lambda *given: (shuffles.append(given[2]), build(*given)))
    return shuffles


def test_a_restart_neither_builds_the_index_nor_scans_the_corpus(corpus, builds, monkeypatch):
    first = corpus.epoch()
    monkeypatch.delattr(_native, "first_misplaced_document")
    assert corpus.epoch() == first
    assert len(builds) == 1 and corpus.entries() == ["checked", "index"]


def test_the_default_folder_follows_xdg(corpus, tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "xdg"))
    corpus.epoch(data_cache_path=None)
    assert len(list(tmp_path.glob("xdg/megatron_lite/index-*"))) == 1


def test_ranks_that_start_together_build_it_once(corpus, builds):
    with ThreadPoolExecutor(8) as ranks:
        epochs = list(ranks.map(lambda rank: corpus.epoch(), range(8)))
    assert len(builds) == 1 and epochs == [corpus.epoch_without_cache()] * 8


def test_ranks_that_all_take_the_builder_for_dead_still_agree(corpus, monkeypatch, capsys):
    monkeypatch.setattr(cache, "_claim_or_wait", lambda path: path.with_suffix(".lease-0"))
    with ThreadPoolExecutor(8) as ranks:
        epochs = list(ranks.map(lambda rank: corpus.epoch(), range(8)))
    assert epochs == [corpus.epoch_without_cache()] * 8 and not capsys.readouterr().err


def test_a_slow_builder_keeps_its_lease(tmp_path, monkeypatch):
    monkeypatch.setattr("megatron_lite.utils.lease._RENEWAL_SECONDS", 0.05)
    monkeypatch.setattr(cache, "_ABANDONED_S", 2)
    drafts = []

    def build(draft):
        drafts.append(draft)
        time.sleep(3)
        draft.touch()

    with ThreadPoolExecutor(3) as ranks:
        list(ranks.map(lambda rank: cache.build_once(tmp_path / "entry", build), range(3)))
    assert len(drafts) == 1 and os.listdir(tmp_path) == ["entry"]


def test_no_other_seed_split_order_or_corpus_gets_a_stale_index(corpus):
    for flags in ({}, {"seed": 1}, {"split": "8,2"}, {"data_order": "megatron"}):
        assert corpus.epoch(**flags) == corpus.epoch_without_cache(**flags)
    before = os.stat(f"{corpus.prefix}.idx")
    write_lengths(corpus.prefix, np.roll(uneven(3000), 1))  # in place, with the same sizes
    os.utime(f"{corpus.prefix}.idx", ns=(before.st_atime_ns, before.st_mtime_ns))
    assert corpus.epoch() == corpus.epoch_without_cache()


def test_a_corpus_that_is_damaged_after_its_check_is_refused(corpus):
    train = corpus.open()
    with open(f"{corpus.prefix}.idx", "r+b") as index:
        index.seek(34 + 4 * 100)
        index.write(b"\x7f")
    with pytest.raises(UserError, match=r"c\.idx was overwritten"):
        train.batch([0])
    assert not [path for path in corpus.cache.glob("index-*") if not path.suffix]
    with pytest.raises(UserError, match=r"c\.idx is corrupt: document 101"):
        corpus.open()


@pytest.mark.parametrize("order", ["native", "megatron"])
@pytest.mark.parametrize("kind", ["checked", "index"])
def test_a_damaged_file_is_built_again(corpus, capsys, kind, order):
    expected = corpus.epoch(data_order=order)
    (path,) = corpus.cache.glob(f"{kind}-*")
    intact = path.read_bytes()
    places = [len(intact) // 2 + offset for offset in range(0, min(150, len(intact) // 2), 7)] + [0, len(intact) - 1]
    flipped = [intact[:at] + bytes([intact[at] ^ 0x81]) + intact[at + 1 :] for at in places]
    for damaged in (b"", intact[:-1], bytes(len(intact)), *flipped):
        path.write_bytes(damaged)
        assert corpus.epoch(data_order=order) == expected
        assert path.read_bytes() == intact and f"{path} is damaged" in capsys.readouterr().err


def test_another_index_under_its_name_counts_as_damage(corpus):
    expected = corpus.epoch()
    (path,) = corpus.cache.glob("index-*")
    corpus.epoch(seed=1)
    (other,) = set(corpus.cache.glob("index-*")) - {path}
    other.replace(path)
    assert corpus.epoch() == expected


def test_a_run_outlives_the_truncation_and_the_deletion_of_its_cache(corpus):
    train = corpus.open()
    expected = corpus.epoch(train)
    os.truncate(next(corpus.cache.glob("index-*")), 0)
    assert corpus.epoch(train) == expected
    shutil.rmtree(corpus.cache)
    assert corpus.epoch(train) == expected and corpus.entries() == ["index"]


@pytest.mark.parametrize("fault", ["no folder", "full"])
def test_an_unusable_cache_costs_one_warning(corpus, monkeypatch, capsys, fault):
    def full(*given):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    if fault == "full":
        monkeypatch.setattr(os, "posix_fallocate", full)
    else:
        corpus.cache.write_text("a file")
    assert corpus.epoch() == corpus.epoch_without_cache()
    (warning,) = capsys.readouterr().err.splitlines()
    assert f"Cannot use the cache {corpus.cache}" in warning and "--data-cache-path" in warning


def test_a_killed_build_leaves_nothing_that_is_used_or_kept(corpus, monkeypatch):
    monkeypatch.setattr(cache, "_ABANDONED_S", 0.1)
    script = """
import os, signal, sys
from megatron_lite.data.indexed import index_cache
from megatron_lite.data.indexed.dataset import IndexedDataset
from megatron_lite.data.pretrain.splits import DataConfig, open_datasets
index_cache._PRIVATE_BYTES = 0
IndexedDataset.require_same_lengths = lambda corpus: os.kill(os.getpid(), signal.SIGKILL)
config = DataConfig(data_path=(sys.argv[1],), split="9,1", data_cache_path=sys.argv[2])
open_datasets(config, 20, 60_000, 0).train.batch([0])
"""
    assert subprocess.run([sys.executable, "-c", script, corpus.prefix, corpus.cache]).returncode == -signal.SIGKILL
    assert list(corpus.cache.glob("*.drafts/*/*/index-*"))
    assert corpus.epoch() == corpus.epoch_without_cache()
    assert corpus.entries() == ["checked", "index"]


def test_the_small_indexes_of_many_sources_go_to_files_together(corpus, monkeypatch):
    monkeypatch.setattr(index_cache, "_PRIVATE_BYTES", 30_000)  # room for two
    corpus.open(data_path=(corpus.prefix,) * 2).batch(range(3))
    assert not corpus.cache.exists()
    corpus.open(data_path=(corpus.prefix,) * 3).batch(range(3))
    assert corpus.entries().count("index") == 3


def test_validation_needs_no_index(corpus, builds):
    config = DataConfig(data_path=(corpus.prefix,), split="1,9", data_cache_path=str(corpus.cache))
    valid = open_datasets(config, 20, 60_000, 0).valid
    assert len(valid.batch(range(2 * valid.per_epoch))["tokens"]) and not builds
