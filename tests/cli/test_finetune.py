"""finetune.py against transformers, one unpadded example at a time."""

import itertools

import pytest
import torch

from megatron_lite.checkpoint.run_folder import saved_steps
from megatron_lite.data.samples import shard_batch
from tests.commands import column, refusal, run, stored_state
from tests.reference import load_model
from tests.tuning import finetune, ids, read, records, with_tokenizer, write


def mean_loss(model, rows):
    total, count = 0.0, 0
    for row in rows:
        source, target = ids(row["source"]), ids(row["target"] + " </s>")
        if model.config.is_encoder_decoder:
            inputs, labels = [*source, 1], target
        else:
            inputs, labels = source + target, [-100] * len(source) + target
        total = total + model(input_ids=torch.tensor([inputs]), labels=torch.tensor([labels])).loss * len(target)
        count += len(target)
    return total / count


@pytest.mark.parametrize(
    ("model", "layout"),
    [
        *(
            (model, layout)
            for model in ("tied", "flan")
            for layout in (
                "--micro-batch-size 4",
                "--tp 2 --pp 2 --micro-batch-size 3",
                "--dp 3 --zero-stage 3 --micro-batch-size 2",
            )
        ),
        pytest.param("tied", "--cp 2 --micro-batch-size 6", marks=pytest.mark.quick),
        ("t5", "--dp 2 --zero-stage 3 --offload --fp32 --micro-batch-size 3"),
    ],
)
def test_a_step_equals_transformers(references, tmp_path, model, layout):
    folder, train, valid = with_tokenizer(references.folder(model), tmp_path / "model"), records(12), records(7, 1)
    data = f"--train-data {write(tmp_path / 't.jsonl', train)} --valid-data {write(tmp_path / 'v.jsonl', valid)}"
    # After one step without clipping, SGD's momentum is the gradient.
    step = f"--global-batch-size 12 --optimizer sgd --lr 0 --weight-decay 0 --clip-grad 0 --save {tmp_path}/run"
    (row,), (evaluation,) = finetune(f"--load {folder} {data} {step} {layout}", tmp_path / "metrics")
    reference = load_model(folder)
    (loss := mean_loss(reference, train)).backward()
    assert row["loss"] == pytest.approx(loss.item(), rel=1e-5)
    assert evaluation["valid_loss"] == pytest.approx(mean_loss(reference, valid).item(), rel=1e-5)
    words = sum(len(text.split()) for each in train for text in each.values())
    assert row["consumed_tokens"] == words + 12 * (1 + reference.config.is_encoder_decoder)
    state = stored_state(tmp_path / "run")
    for name, parameter in reference.named_parameters():
        assert (state["momentum", name] - parameter.grad).abs().max() <= 1e-4 * parameter.grad.abs().max(), name


def test_every_example_is_scored_once_against_its_uncut_reference(references, tmp_path):
    scorer = pytest.importorskip("rouge_score.rouge_scorer").RougeScorer
    folder, valid = with_tokenizer(references.folder("flan"), tmp_path / "model"), records(7, 2)
    flags = f"--load {folder} --valid-data {write(tmp_path / 'v.jsonl', valid)} --metrics rouge exact_match"
    model = load_model(folder)
    for row in valid[:3]:  # which the model then gets right as far as it may write
        answer = model.generate(torch.tensor([ids(row["source"] + " </s>")]), max_new_tokens=3, use_cache=False)[0]
        row["target"] = " ".join(f"w{token - 6}" for token in answer.tolist() if 6 <= token < 96) + " w1 w2"
    write(tmp_path / "v.jsonl", valid)
    results = []
    for name, layout in enumerate(("--micro-batch-size 8", "--dp 3 --zero-stage 3 --eval-micro-batch-size 2")):
        _, (scores,) = finetune(
            f"{flags} --max-target-length 3 {layout} --output-dir {tmp_path}/{name}", tmp_path / f"m{name}"
        )
        assert read(tmp_path / f"{name}/results-step-0.json") == [scores]
        results.append(read(tmp_path / f"{name}/predictions-valid-step-0.jsonl"))
    assert results[0] == results[1] and column(results[0], "reference") == column(valid, "target")
    for kind in ("rouge1", "rouge2", "rougeL", "rougeLsum"):
        each = [scorer([kind], True).score(row["reference"], row["prediction"])[kind] for row in results[0]]
        assert 0 < scores[kind] == pytest.approx(100 * sum(score.fmeasure for score in each) / 7)


def test_it_learns_and_keeps_the_best_and_the_export_generates(references, tmp_path, capsys):
    folder, rows = with_tokenizer(references.folder("untied"), tmp_path / "model"), records(4)
    data = write(tmp_path / "data.jsonl", rows)
    flags = (
        f"--load {folder} --train-data {data} --valid-data {data} --global-batch-size 4 --micro-batch-size 4 --lr 2e-2"
    )
    flags += " --train-epochs 60 --eval-interval-epochs 20 --metrics exact_match --zero-shot-evaluation"
    flags += f" --save {tmp_path}/run --save-interval 20 --save-total-limit 2 --metric-for-best-model exact_match"
    _, evaluations = finetune(flags, tmp_path / "metrics")
    assert column(evaluations, "step") == [0, 20, 40, 60] and saved_steps(tmp_path / "run") == [40, 60]
    assert evaluations[0]["exact_match"] == 0 and evaluations[-1]["exact_match"] == 100
    assert (
        finetune(f"--load {tmp_path}/run --valid-data {data} --metrics exact_match", tmp_path / "again")[1][0][
            "exact_match"
        ]
        == 100
    )
    run("convert", f"--load {tmp_path}/run --save {tmp_path}/hf --to hf")
    capsys.readouterr()
    run("generate", f"--load {tmp_path}/hf --device cpu --input {data}")
    assert capsys.readouterr().out.splitlines() == column(rows, "target")


def test_no_example_is_left_out_and_a_finished_run_can_be_scored_again(references, tmp_path):
    folder, data = with_tokenizer(references.folder("t5"), tmp_path / "model"), write(tmp_path / "t.jsonl", records(9))
    flags = f"--load {folder} --train-data {data} --valid-data {data} --lora-rank 2 --lr 1e-2 --save {tmp_path}/run"
    steps, (last,) = finetune(flags, tmp_path / "metrics")
    assert column(steps, "consumed_samples") == [8, 16]
    _, (again,) = finetune(f"{flags} --train-iters 0 --metrics f1", tmp_path / "again")
    assert again["valid_loss"] == pytest.approx(last["valid_loss"], rel=1e-5) and saved_steps(tmp_path / "run") == [2]


def test_a_failure_in_generation_loses_no_training(references, tmp_path, monkeypatch):
    folder, data = with_tokenizer(references.folder("t5"), tmp_path / "model"), write(tmp_path / "t.jsonl", records(8))
    monkeypatch.setattr("megatron_lite.generation.generator.Generator.generate", None)
    with pytest.raises(TypeError):
        finetune(
            f"--load {folder} --train-data {data} --valid-data {data} --metrics f1 --save {tmp_path}/run",
            tmp_path / "m",
        )
    assert saved_steps(tmp_path / "run") == [1]


def test_cut_records_keep_their_ends_and_are_counted(references, tmp_path, capsys):
    folder = with_tokenizer(references.folder("t5"), tmp_path / "model")
    (tmp_path / "data.csv").write_text("in;out\nw1 w2 w3 w4 w5 w6;w7 w8 w9\nw1;w2\n")
    flags = f"--load {folder} --valid-data {tmp_path}/data.csv --source-field in --target-field out"
    flags += " --source-prefix 'w0 ' --source-suffix ' Answer:' --max-source-length 5 --max-target-length 3"
    finetune(f"{flags} --input-record-file {tmp_path}/seen.jsonl", tmp_path / "metrics")
    assert [(row["source"], row["target"]) for row in read(tmp_path / "seen.jsonl")] == [
        ("w0 w1 w2 Answer: </s>", "w7 w8 </s>"),
        ("w0 w1 Answer: </s>", "w2 </s>"),
    ]
    assert "1 sources and 1 targets were cut" in capsys.readouterr().out


def test_fractions_hold_every_example_once(references, tmp_path):
    folder, rows = with_tokenizer(references.folder("t5"), tmp_path / "model"), records(14)
    flags = f"--load {folder} --train-data {write(tmp_path / 't.jsonl', rows)}"
    flags += " --max-train-examples 11 --global-batch-size 2"
    parts = []
    for number in range(3):
        fraction = f"--n-dataset-fractions 3 --train-fraction-number {number} --input-record-file {tmp_path}/seen"
        finetune(f"{flags} {fraction}", tmp_path / "metrics")
        parts.append([text.removesuffix(" </s>") for text in column(read(tmp_path / "seen"), "source")])
    assert list(map(len, parts)) == [4, 4, 3]
    assert sorted(text for part in parts for text in part) == sorted(column(rows[:11], "source"))


@pytest.mark.parametrize(("count", "size", "ranks"), [(24, 4, 3), (24, 1, 3), (7, 2, 3), (1, 3, 2), (18, 3, 2)])
def test_grouping_deals_each_sample_once_and_alike_together(count, size, ranks):
    positions, sizes = range(100, 100 + count), [position * 7 % count for position in range(count)]
    shares = [shard_batch(positions, sizes, size, rank, ranks) for rank in range(ranks)]
    assert sorted(each for rank in shares for share in rank for each in share) == list(positions)
    assert len({len(rank) for rank in shares}) == 1 and all(len(share) <= size for rank in shares for share in rank)
    rounds = [[sizes[each - 100] for share in one for each in share] for one in zip(*shares, strict=True)]
    assert all(min(earlier) >= max(later) for earlier, later in itertools.pairwise(rounds))


def test_mistakes_are_named(references, tmp_path):
    folder = with_tokenizer(references.folder("t5"), tmp_path / "model")
    data = f"--train-data {write(tmp_path / 't.jsonl', records(9))}"
    for flags, expected in (
        (data, "There is no model to tune"),
        (f"--load {folder}", "There are no examples"),
        (f"--load {references.folder('t5')} {data}", "without a tokenizer"),
        (f"--load {folder} {data} --source-field text", "line 1 has no key 'text'. Keys found: 'source', 'target'"),
        (f"--load {folder} {data} --seq-length 8", "--max-source-length"),
        (f"--load {folder} {data} --step-batch-size-schedule 0:2 1K:4", "Use --rampup-batch-size"),
        (f"--load {folder} {data} --metrics rouge", "--valid-data"),
        (f"--load {folder} {data} --lora-rank 2 --lora-targets q_proj", "q_proj is no projection"),
        (f"--load {folder} {data} --lora-alpha 2", "--lora-rank is required"),
        (f"--load {folder} {data} --train-fraction-number 1", "need each other"),
    ):
        assert expected in refusal("finetune", flags)
