"""Mixes that change by a resume or by a schedule, at the level of samples."""

import json
import random
import shlex
import shutil

import numpy as np
import pytest

from megatron_lite.config.commands import PRETRAIN_LLAMA
from megatron_lite.config.data import MASK_SUFFIX, DataConfig
from megatron_lite.config.run import BatchSizes
from megatron_lite.data.pretrain.mix_history import MixHistory
from megatron_lite.data.pretrain.mixing import RunStart
from megatron_lite.data.pretrain.splits import open_datasets
from megatron_lite.data.samples import shard_batch
from megatron_lite.utils.errors import UserError
from tests.data.corpora import numbered_documents, read_corpus, write_corpus
from tests.data.mixes import (
    SEQ_LENGTH,
    VOCAB_SIZE,
    assert_whole_epochs,
    by_source,
    per_epoch,
    random_mix,
    write_sources,
)


@pytest.fixture
def prefixes(tmp_path):
    return write_sources(tmp_path / "data")


class Run:
    """Launches that read steps of samples. Only what a checkpoint holds goes from one to the next."""

    def __init__(self):
        self.step, self.rows, self.stored = 0, [], None

    def launch(self, mix, steps, batch=4, ranks=1, micro_batch=1, seq_length=SEQ_LENGTH, split="1", **flags):
        history = self.stored and MixHistory.from_stored(json.loads(self.stored))
        start = RunStart(BatchSizes(batch), self.step, len(self.rows), history)
        config = DataConfig(data_path=tuple(mix), split=split, **flags)
        data = open_datasets(config, seq_length, VOCAB_SIZE, 7, start=start)
        for _ in range(steps):
            indices, read = range(len(self.rows), len(self.rows) + batch), {}
            for rank in reversed(range(ranks)):
                for own in shard_batch(indices, None, micro_batch, rank, ranks):
                    read |= zip(own, data.train.batch(own)["labels"].tolist(), strict=True)
            self.rows += [read[index] for index in indices]
        self.step += steps
        self.stored = json.dumps(data.history.to_stored())
        return data


@pytest.mark.parametrize("seed", range(4))
def test_no_change_of_mix_layout_or_batch_repeats_or_skips_a_sample(prefixes, tmp_path, seed):
    rng, places = random.Random(seed), [prefixes, write_sources(tmp_path / "moved")]
    for _ in range(25):
        run, changes = Run(), {}
        for _ in range(rng.randint(2, 7)):
            mix, steps, batch = random_mix(rng, rng.choice(places)), rng.randrange(6), rng.randint(1, 9)
            changes[len(run.rows)] = mix
            data = run.launch(mix, steps, batch, rng.randint(1, 5), rng.randint(1, 3))
        assert_whole_epochs(run.rows)
        read = {name: len(rows) for name, rows in by_source(run.rows).items() if rows}
        expected = {f"consumed_tokens/{name}": count * SEQ_LENGTH for name, count in read.items()}
        expected |= {f"epochs/{name}": count / per_epoch(name) for name, count in read.items()}
        assert data.usage(len(run.rows)) == expected
        assert (
            data.train.batch(range(len(run.rows)))["labels"].tolist() == run.rows
        )  # also in sources that were dropped

        # The same changes as a schedule, with a step for each sample, and with stops of its own.
        scheduled, first = Run(), changes.pop(0)
        schedule = tuple(word for sample, mix in changes.items() for word in (f"{sample}:", *mix))
        while left := len(run.rows) - scheduled.step:
            scheduled.launch(first, rng.randint(1, left), batch=1, data_schedule=schedule)
        assert scheduled.rows == run.rows


def test_each_mix_has_its_weights(prefixes):
    web, code, math = (prefixes[name] for name in ("web", "code", "math"))
    run = Run()
    data = run.launch(["3", web, "1", code], 20, data_schedule=(f"10: 1 {code} 4 {math}",))
    counts = [[len(rows) for rows in by_source(part).values()] for part in (run.rows[:40], run.rows[40:])]
    assert counts == [[30, 10, 0, 0], [0, 8, 32, 0]]
    lines = data.describe(80)
    assert lines[1].endswith("22.5% of the run, 2.25 epochs") and lines[4] == "mix from step 11: 20% code; 80% math"
    assert data.usage(10**15)["consumed_tokens/math"] == (10**15 - 40) * 4 // 5 * SEQ_LENGTH


def test_moving_renaming_reordering_and_rescaling_change_nothing(prefixes, tmp_path):
    unbroken, run = Run(), Run()
    unbroken.launch(["0.7", prefixes["web"], "0.3", prefixes["code"]], 9)
    run.launch(["0.7", prefixes["web"], "0.3", prefixes["code"]], 4)
    renamed = write_corpus(tmp_path / "github", read_corpus(prefixes["code"]))
    shutil.move(tmp_path / "data", tmp_path / "moved")
    data = run.launch(["3", renamed, "7", f"{tmp_path}/moved/web"], 5)
    assert run.rows == unbroken.rows and data.notices == [] and "epochs/code" in data.usage(36)


def test_a_resume_says_what_has_changed_once(prefixes):
    web, code, math, books = prefixes.values()
    run = Run()
    run.launch(["1", web, "1", code], 2)
    run.launch(["1", web, "1", math], 2)
    mix = ["2", code, "1", web, "1", books]
    assert run.launch(mix, 2).notices == [
        "The mix changes after step 4: web goes from 50% to 25%; code is back at 50%, after 0.50 epochs; "
        "math is dropped; books is added at 25%. Each source goes on where it stood."
    ]
    stored = run.stored
    assert run.launch(mix, 2).notices == [] and run.stored == stored


def test_sources_of_one_name_are_told_apart_by_their_content(prefixes, tmp_path):
    for folder, name in (("en", "web"), ("de", "code"), ("fr", "math")):
        (tmp_path / folder).mkdir()
        write_corpus(tmp_path / folder / "wiki", read_corpus(prefixes[name]))
    en, de, fr = (f"{tmp_path}/{folder}/wiki" for folder in ("en", "de", "fr"))
    run = Run()
    for mix in ([en], [de], [de, en, fr], [fr, de], [en]):
        data = run.launch(mix, 5)
    assert_whole_epochs(run.rows)
    assert [source.name for source in data.history.sources] == ["wiki", "wiki#2", "fr/wiki"]


def test_a_corpus_that_is_listed_twice_keeps_two_positions(prefixes):
    mix, unbroken, run = ["1", prefixes["web"], "3", prefixes["web"]], Run(), Run()
    unbroken.launch(mix, 6)
    for _ in range(2):
        data = run.launch(mix, 3)
    assert run.rows == unbroken.rows and data.history.counts(24) == [6, 18]


def test_other_content_or_another_cut_starts_anew(prefixes):
    web, run = prefixes["web"], Run()
    run.launch([web], 2)
    longer = run.launch([web], 1, seq_length=8)
    assert "web has another split, sequence length or seed" in longer.notices[1]
    assert longer.usage(12)["consumed_tokens/web"] == 8 * 4 + 4 * 8
    run.launch([web], 9)
    assert_whole_epochs([row for row in run.rows if len(row) == SEQ_LENGTH])
    write_corpus(web, numbered_documents([6] * 9))
    data = run.launch([web], 1)
    assert "has other content than the web that the run has read" in data.notices[1]
    assert data.usage(52)["consumed_tokens/web#3"] == 16
    with pytest.raises(UserError, match="has changed since the run read it"):
        data.train.batch([0])


def test_a_dropped_source_may_be_deleted(prefixes, tmp_path):
    run = Run()
    run.launch([prefixes["web"]], 2)
    (tmp_path / "data/web.idx").unlink()
    data = run.launch([prefixes["code"]], 2)
    with pytest.raises(UserError, match="The source web has left"):
        data.train.batch([0])


@pytest.mark.parametrize("order", ["native", "megatron"])
def test_a_sample_is_the_parts_of_its_documents_and_counts_for_its_source(prefixes, order):
    config = DataConfig(data_path=("2", prefixes["web"], "1", prefixes["code"]), split="4,1", data_order=order)
    data = open_datasets(config, 9, VOCAB_SIZE, 7, train_samples=60)
    batch = data.train.batch(range(60))
    rows = np.hstack([batch["tokens"], batch["labels"][:, -1:]]).tolist()
    for index, row in enumerate(rows):
        number, position = data.blend.order.locate(index)
        source, documents = data.blend.sources[number], read_corpus(data.history.sources[number].prefix)
        assert [token for at, first, n in source.documents_at(position) for token in documents[at][first:][:n]] == row
        assert data.usage(index).get("consumed_tokens/code", 0) == 9 * len(by_source(rows[:index])["code"])


def test_a_schedule_reads_alike_from_words_quotes_and_yaml(tmp_path):
    (tmp_path / "block.yaml").write_text("data-schedule: |\n  5: 1 a 4 b\n  9: c\n")
    (tmp_path / "list.yaml").write_text('data-schedule:\n  - "5: 1 a 4 b"\n  - "9: c"\n')
    files = [["--config", str(path)] for path in tmp_path.iterdir()]
    spellings = ["5: 1 a 4 b 9: c", "'5: 1 a 4 b' '9: c'", "5: '1 a 4 b' 9: c"]
    typed = [shlex.split(f"--data-schedule {each}") for each in spellings]
    for words in (*typed, *files):
        data = PRETRAIN_LLAMA.resolve(["--data-path", "a", *words]).data
        assert data.scheduled_mixes() == {5: [(1.0, "a"), (4.0, "b")], 9: [(None, "c")]}
    (tmp_path / "mapping.yaml").write_text("data-schedule:\n  5: 1 a 4 b\n")
    with pytest.raises(UserError, match="Put text with a colon in quotes"):
        PRETRAIN_LLAMA.resolve(["--data-path", "a", "--config", str(tmp_path / "mapping.yaml")])


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--data-path a --data-schedule 1 a", "Begin with a step"),
        ("--data-path a --data-schedule 0: a", "must rise, from 1 on"),
        ("--data-path a --data-schedule 5: a 5: b", "must rise"),
        ("--data-path a --data-schedule 5: 9: b", "no source after '5:'"),
        ("--data-path a --data-schedule 5: 1 a b", "Put a weight before every prefix"),
        ("--data-path a --data-schedule 5: 0 a 1 b", "above 0"),
        ("--mock-data --data-schedule 5: a", "Give the first mix as --data-path"),
        ("--data-path a --data-order megatron --data-schedule 5: a", "one mix for the whole run"),
        ("--data-path a --phase-transition-iterations 5,x", "Give steps from 1"),
    ],
)
def test_bad_schedules_are_refused(flags, message):
    with pytest.raises(UserError, match=message):
        PRETRAIN_LLAMA.resolve(flags.split())


def test_a_schedule_leaves_named_validation_data_alone(prefixes):
    web, code, math, _ = prefixes.values()
    config = DataConfig(train_data_path=(web,), valid_data_path=(code,), data_schedule=("2:", math, "50:", web))
    data = open_datasets(config, SEQ_LENGTH, VOCAB_SIZE, 7, train_samples=9)
    assert len(by_source(data.train.batch(range(9))["labels"].tolist())["math"]) == 7
    assert np.array_equal(data.evaluated_at(3).valid.batch(range(8))["labels"], data.valid.batch(range(8))["labels"])
    assert data.notices == ["The mix after step 50 of --data-schedule has no effect, as the run ends before it."]


def test_validation_has_the_runs_name_for_each_source(prefixes, tmp_path):
    web, other_web = prefixes["web"], write_corpus(tmp_path / "web", numbered_documents([9] * 4, 0))
    data = Run().launch([web], 4, split="1,1", data_schedule=("1:", other_web, "2:", web, other_web))
    names = [list(data.evaluated_at(step).valid_sources) for step in (1, 2, 3)]
    assert names == [["web"], ["web#2"], ["web", "web#2"]]
    assert {key for key in data.usage(16) if "epochs" in key} == {"epochs/web", "epochs/web#2"}


def test_a_mix_without_a_test_sample_keeps_its_own_validation(prefixes):
    data = Run().launch([prefixes["web"]], 2, split="2,2,1", data_schedule=("1:", prefixes["books"]))
    assert list(data.evaluated_at(2).valid_sources) == ["books"] and data.evaluated_at(2).test is data.test
    assert data.notices == ["The mix after step 1 is too small for a test sample, so the last is kept."]


def test_a_change_to_a_mix_that_is_over_is_noted(prefixes):
    run, schedule = Run(), {"data_schedule": ("1:", prefixes["code"])}
    run.launch([prefixes["web"]], 2, **schedule)
    assert run.launch([prefixes["web"]], 1, **schedule).notices == []
    (notice,) = run.launch([prefixes["books"]], 1, **schedule).notices
    assert "has no effect" in notice and "add an entry '3:'" in notice


def test_a_new_loss_mask_is_noted_once(prefixes):
    run, web = Run(), prefixes["web"]
    run.launch([web], 2)
    write_corpus(web + MASK_SUFFIX, [[1] * len(document) for document in read_corpus(web)])
    assert run.launch([web], 1).notices == ["The loss mask is not the one that the run had so far, for web."]
    assert run.launch([web], 1).notices == []


def test_of_very_many_sources_the_largest_are_logged(prefixes, monkeypatch):
    monkeypatch.setattr("megatron_lite.data.pretrain.splits._LOGGED_SOURCES", 1)
    data = Run().launch(["1", prefixes["web"], "2", prefixes["code"], "1", prefixes["math"]], 0)
    assert data.usage(8) == {
        "consumed_tokens/code": 4 * SEQ_LENGTH,
        "epochs/code": 4 / per_epoch("code"),
        "consumed_tokens_of_other_sources": 4 * SEQ_LENGTH,
    }
