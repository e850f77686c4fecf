"""Prompts, targets, sampling and scores of extraction tasks."""

import json
from collections import Counter

import pytest

from megatron_lite.config.sft import InstructionConfig, SftDataConfig
from megatron_lite.data.sft.encoder import SftEncoder
from megatron_lite.data.sft.instructions import InstructionTasks
from megatron_lite.data.tokenizers.tokenizer import load_tokenizer
from megatron_lite.generation.metrics import count, summarize
from megatron_lite.utils.errors import UserError
from tests.tuning import finetune, read, with_tokenizer

ARGUMENTS = [{"name": "Tern", "role": "vessel"}, {"name": "Oslo", "role": "place"}]
RECORD = {
    "sentence": "Tern reached Oslo.",
    "entities": [{"name": "Tern", "type": "ship"}, {"name": "it", "type": "NA"}, {"name": "Oslo", "type": "city"}],
    "relations": [{"head": {"name": "Tern"}, "type": "docked in", "tail": {"name": "Oslo"}}],
    "events": [{"type": "arrival", "trigger": "reached", "arguments": ARGUMENTS}],
}
ROLES = {"arrival": ["vessel", "place"]}
LABELS = {"NER": ["ship", "city"], "RE": ["docked in"], "EE": [["arrival"], ["vessel"]], "EET": ROLES, "EEA": ROLES}


def write_tasks(folder, datasets, instructions=("Name the entities. \n",), strategy="random"):
    """`datasets` has the records for each task and name, which serve every split."""
    files = {"instructions": {task: [{"instruction": text} for text in instructions] for task in LABELS}}
    for (task, name), records in datasets.items():
        (folder / task / name).mkdir(parents=True, exist_ok=True)
        files[f"{task}/{name}/labels"] = LABELS[task]
        for split in ("train", "dev", "test"):
            files[f"{task}/{name}/{split}"] = records
            entry = {"dataset name": name, "sampling strategy": strategy}
            files.setdefault(f"{split}_tasks", {}).setdefault(task, []).append(entry)
    for name, content in files.items():
        (folder / f"{name}.json").write_text(json.dumps(content))
    return {"data_dir": str(folder), "task_config_dir": str(folder), "instruction_file": f"{folder}/instructions.json"}


def examples(paths, split="train", seed=0, **options):
    return InstructionTasks(InstructionConfig(**paths, **options), SftDataConfig(), []).examples(split, seed)


def test_the_prompt_is_spelled_exactly(tmp_path):
    (one,) = examples(write_tasks(tmp_path, {("NER", "ports"): [RECORD]}), add_task_name=True, add_dataset_name=True)
    expected = "Task:NER\nDataset:ports\nName the entities. \nOption: ship, city \nText: Tern reached Oslo. \nAnswer:"
    assert one.source + one.prompt_suffix == expected


@pytest.mark.parametrize(
    ("task", "target"),
    [
        ("NER", " ship: Tern; city: Oslo"),
        ("RE", " docked in: Tern, Oslo"),
        ("EE", " ( arrival: reached,  Tern: vessel, Oslo: place) "),
        ("EET", " arrival: reached"),
        ("EEA", " Tern: vessel; Oslo: place"),
    ],
)
def test_targets(tmp_path, task, target):
    empty = {"sentence": "Nothing.", "entities": [], "relations": [], "events": []}
    found = [each.target for each in examples(write_tasks(tmp_path, {(task, "a"): [RECORD, empty]}))]
    assert found == [target, " None"][: 1 if task == "EEA" else 2]  # which asks once for each event


def test_a_long_prompt_keeps_its_cue_and_braces_stay_text(tmp_path):
    record = RECORD | {"sentence": "{0} {x} " + "on and " * 99}
    (one,) = examples(write_tasks(tmp_path, {("NER", "a"): [record]}, ["Use {braces}. "]))
    assert one.source.startswith("Use {braces}. Option: ship, city \nText: {0} {x} on")
    tokenizer = load_tokenizer("google/flan-t5-small")
    (pair,) = SftEncoder(tokenizer, SftDataConfig(max_source_length=40), 9, has_encoder=True).encode([one])
    assert len(pair.source) == 40 and tokenizer.decode(pair.source, keep_special=True).endswith(" Answer:</s>")


def test_caps_sample_and_oversampling_fills(tmp_path):
    datasets = {("NER", str(size)): [RECORD | {"sentence": str(n)} for n in range(size)] for size in (50, 3)}
    paths, caps = (
        write_tasks(tmp_path, datasets),
        {"max_num_instances_per_task": 10, "max_num_instances_per_eval_task": 5},
    )

    def sentences(name, *arguments, **options):
        return [int(e.source.split()[-1]) for e in examples(paths, *arguments, **caps, **options) if e.dataset == name]

    assert len(set(sentences("50"))) == 10 and sentences("50") == sentences("50") != sentences("50", "train", 1)
    assert max(sentences("50")) > 10 and sentences("3") == [0, 1, 2]
    assert sorted(Counter(sentences("3", over_sampling=True)).values()) == [3, 3, 4]
    assert [len(sentences(name, "dev", over_sampling=True)) for name in ("50", "3")] == [5, 3]
    assert len(sentences("50", "test")) == 50
    write_tasks(tmp_path, datasets, ["A", "B"], strategy="full")
    assert len(sentences("50")) == 50
    assert {each.source[0] for each in examples(paths, instruction_strategy="multiple")} == {"A", "B"}


@pytest.mark.parametrize(
    ("file", "content", "expected"),
    [
        ("NER/a/train", [{"sentence": "x", "entities": [{"name": "x"}]}], "train.json.* no record of the task NER"),
        ("NER/a/labels", {"a": 1}, "does not hold the labels"),
        ("train_tasks", {"ES": []}, "These are supported"),
        ("train_tasks", {"NER": [{"dataset name": "b"}]}, "b/labels.json"),
        ("instructions", {"RE": []}, "no zero-shot instruction for NER"),
    ],
)
def test_faults_are_named(tmp_path, file, content, expected):
    paths = write_tasks(tmp_path, {("NER", "a"): [RECORD]})
    (tmp_path / f"{file}.json").write_text(json.dumps(content))
    with pytest.raises(UserError, match=expected):
        examples(paths)


def test_f1_is_micro_by_dataset_and_a_mean_by_task():
    cases = [
        ("NER", "a", "City : oslo; ship:Tern;ship: Gull", " ship: Tern; city: Oslo"),  # 2 right of 3, for 2
        ("NER", "a", "None", " None"),  # which earns nothing
        ("NER", "b", "None", " ship: Tern"),
        (
            "EE",
            "c",
            "( arrival: reached, Oslo: place, Tern: vessel), (x: y, None)",
            " ( arrival: reached,  Tern: vessel, Oslo: place) ",
        ),
    ]
    scores = summarize(
        [(task, name, count(["f1", "exact_match"], ours, theirs, task)) for task, name, ours, theirs in cases]
    )
    expected = {
        "f1/NER/a": 80,
        "f1/NER/b": 0,
        "f1/NER": 40,
        "f1/EE": 200 / 3,
        "f1": 200 * 3 / (5 + 4),
        "exact_match": 25,
    }
    assert {name: scores[name] for name in expected} == pytest.approx(expected)


def test_a_run_scores_each_dataset(references, tmp_path):
    paths = write_tasks(tmp_path, {("NER", "a"): [RECORD] * 3, ("RE", "b"): [RECORD] * 5})
    flags = " ".join(f"--{name} {path}" for name, path in paths.items())
    folder = with_tokenizer(references.folder("t5"), tmp_path / "model")
    _, (scores,) = finetune(f"--load {folder} {flags} --metrics f1 --output-dir {tmp_path}/out", tmp_path / "metrics")
    assert {"f1", "f1/NER", "f1/RE/b", "test_f1/NER/a", "test_loss"} < set(scores)
    assert [row["dataset"] for row in read(tmp_path / "out/predictions-test-step-1.jsonl")] == list("aaabbbbb")
