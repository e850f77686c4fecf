"""A random job that stops under one layout and resumes under another equals the same job in one process.

`make test-combinations` draws hundreds. One process is held against transformers and TRL by the other tests.
"""

import warnings

import torch

from tests.commands import column, read_metrics, run, stored_state
from tests.reference import T5_MODELS, disturbed
from tests.training.combinations import draw_combination
from tests.tuning import pairs, records, with_tokenizer, write

STEPS = 4
# The least error that is allowed: in a loss, a gradient's norm, and all tensors of one kind in the last checkpoint.
ROUNDING = {"fp32": 2e-4, "fp16": 1e-2, "bf16": 5e-2}
ROUNDINGS = 3  # half precision may also differ by this many times what it moves one process from fp32


def job_of(combination, references, folder):
    """Returns the command, and all flags but those of layout and precision."""
    model = with_tokenizer(references.folder(combination.family), folder / "model")
    flags = (
        f"--device cpu --load {model} --train-iters {STEPS} --lr 1e-2 --adam-eps 1e-3 --log-interval 1 "
        f"--eval-interval {STEPS} {combination.flags}"
    )
    if combination.teacher:
        teacher = references.folder(combination.teacher)
        if combination.teacher == combination.family:  # the loss would be nothing but rounding
            teacher = disturbed(teacher, folder / "other")
        flags += f" --teacher {with_tokenizer(teacher, folder / 'teacher')}"
    if combination.objective != "pretraining":
        make = records if combination.objective == "sft" else pairs
        train, valid = write(folder / "train.jsonl", make(11)), write(folder / "valid.jsonl", make(5, seed=1))
        flags += f" --objective {combination.objective} --max-target-length 8"
        return "finetune", f"{flags} --train-data {train} --valid-data {valid}"
    text = write(folder / "text.jsonl", [{"text": each["source"]} for each in records(90)])
    run("preprocess", f"--input {text} --output-prefix {folder}/my --tokenizer {model} --append-eod --workers 1")
    command = "pretrain-t5" if combination.family in T5_MODELS else "pretrain-llama"
    return command, f"{flags} --data-path {folder}/my_text_document --split 4,1 --seq-length 13 --eval-iters 1"


def outcome(command, flags, precision, layouts, folder):
    """Runs an equal part of the job under each layout, and returns what it logged and stored, as vectors."""
    flags += f" --{precision} --save {folder} --metrics-file {folder}.jsonl --exit-interval {STEPS // len(layouts)}"
    for layout in layouts:
        run(command, f"{flags} {layout}" + (" --loss-scale 64" if precision == "fp16" else ""))
    metrics = folder.with_suffix(".jsonl")
    rows, state = read_metrics(metrics), stored_state(folder)
    assert column(rows, "step") == list(range(1, STEPS + 1))
    vectors = {key: torch.tensor(column(rows, key)) for key in ("loss", "grad_norm", "consumed_tokens")}
    vectors["valid_loss"] = torch.tensor(read_metrics(metrics, "valid_loss")[-1]["valid_loss"])
    for kind in {kind for kind, _ in state}:
        vectors[kind] = torch.cat([state[key].flatten() for key in sorted(state) if key[0] == kind])
    return vectors


def errors(ours, theirs):
    assert ours.keys() == theirs.keys() and ours["consumed_tokens"].equal(theirs["consumed_tokens"])
    return {
        key: ((ours[key] - expected).double().norm() / expected.double().norm().clamp(min=1e-12)).item()
        for key, expected in theirs.items()
    }


def excessive_errors(combination, references, folder, seed):
    folder.mkdir()
    command, flags = job_of(combination, references, folder)
    flags += f" --seed {seed}"
    alone = outcome(command, flags, combination.precision, [""], folder / "alone")
    resumed = outcome(command, flags, combination.precision, combination.layouts, folder / "resumed")
    allowed = dict.fromkeys(alone, ROUNDING[combination.precision])
    if combination.precision != "fp32":
        rounding = errors(alone, outcome(command, flags, "fp32", [""], folder / "exact"))
        allowed = {key: max(least, ROUNDINGS * rounding[key]) for key, least in allowed.items()}
    return {key: error for key, error in errors(resumed, alone).items() if not error <= allowed[key]}


def test_a_random_combination(references, tmp_path, combination_seed):
    """The last bit decides a gradient where a value meets a clip, a ReLU's kink or a tie between experts.

    That is rare, so a job that differs passes if it differs again in the same way, which a race would not, and agrees
    on other samples. A fault that only rare samples show would pass too, so trace each job that this warns of.
    """
    combination = draw_combination(combination_seed, references)
    if first := excessive_errors(combination, references, tmp_path / "first", seed=1):
        assert excessive_errors(combination, references, tmp_path / "again", seed=1) == first, combination
        assert not excessive_errors(combination, references, tmp_path / "second", seed=2), combination
        warnings.warn(f"Only the first samples gave {first} for {combination}", stacklevel=1)
