"""Turns folders of extraction tasks into examples. docs/instruction-tasks.md describes the files and the prompts."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

from megatron_lite.config.reading import ReadingConfig
from megatron_lite.config.sft import InstructionConfig
from megatron_lite.data.readers.reader import RecordReader
from megatron_lite.data.readers.record import BadRecord, Record
from megatron_lite.data.sft.examples import TextExample
from megatron_lite.data.sft.extraction import TASKS
from megatron_lite.data.shuffle import shuffled_indices
from megatron_lite.utils.errors import UserError, require
from megatron_lite.utils.files import read_json
from megatron_lite.utils.seeds import derive_seed

_CUE = " \nAnswer:"


class InstructionTasks:
    def __init__(self, config: InstructionConfig, reading: ReadingConfig, notices: list[str]) -> None:
        assert config.data_dir and config.task_config_dir and config.instruction_file
        self._config, self._reading, self._notices = config, reading, notices
        self._data, self._lists = Path(config.data_dir).expanduser(), Path(config.task_config_dir).expanduser()
        self._instructions = read_json(Path(config.instruction_file))
        require(
            any(self._lists.glob("*_tasks.json")),
            f"--task-config-dir {self._lists} holds none of train_tasks.json, dev_tasks.json and test_tasks.json.",
        )

    def examples(self, split: str, seed: int) -> list[TextExample]:
        """Returns the examples of the train, dev or test split, or none if it has no list of tasks."""
        config, examples = self._config, []
        cap = {"train": config.max_num_instances_per_task, "dev": config.max_num_instances_per_eval_task}.get(split)
        for task, dataset, is_capped in self._datasets(self._lists / f"{split}_tasks.json"):
            found = self._read(task, dataset, split, seed)
            if cap and is_capped and (len(found) > cap or (config.over_sampling and split == "train")):
                repeats, rest = divmod(cap, len(found))
                chosen = sorted(shuffled_indices(len(found), seed, task, dataset)[:rest])
                found = found * repeats + [found[index] for index in chosen]
            examples += found
        return examples

    def _datasets(self, path: Path) -> Iterator[tuple[str, str, bool]]:
        for task, entries in read_json(path).items() if path.exists() else ():
            require(task in TASKS, f"{path} names the task {task!r}. These are supported: {', '.join(TASKS)}.")
            for entry in entries if isinstance(entries, list) else [{}]:
                require(
                    isinstance(entry, dict) and isinstance(entry.get("dataset name"), str),
                    f'In {path}, {task} must be a list such as [{{"dataset name": "conll"}}].',
                )
                strategy = entry.get("sampling strategy", "random")
                require(
                    strategy in ("random", "full"), f"{path}: the strategy {strategy!r} is neither random nor full."
                )
                yield task, entry["dataset name"], strategy == "random"

    def _read(self, task: str, dataset: str, split: str, seed: int) -> list[TextExample]:
        config, folder, instructions = self._config, self._data / task / dataset, self._instructions_for(task)
        try:
            questions = TASKS[task](read_json(folder / "labels.json", object))
        except (TypeError, ValueError, AttributeError):
            raise UserError(
                f"{folder / 'labels.json'} does not hold the labels of a task of the kind {task}."
            ) from None
        heading = f"Task:{task}\n" * config.add_task_name
        heading += f"Dataset:{config.common_dataset_name or dataset}\n" * config.add_dataset_name

        def convert(record: Record) -> list[TextExample]:
            sentence = record.text("sentence", "another --data-dir")
            opening = heading + instructions[derive_seed(seed, sentence) % len(instructions)]
            try:
                asked = list(questions(record.fields))
                "".join(text for pair in asked for text in pair).encode()
            except (LookupError, TypeError, AttributeError, UnicodeError) as error:
                fault = (
                    f"{error} is missing" if isinstance(error, KeyError) else f"a value is of the wrong kind ({error})"
                )
                raise BadRecord(f"{record.where} is no record of the task {task}: {fault}.") from None
            return [
                TextExample(f"{opening}{options} \nText: {sentence}", target, _CUE, task, dataset)
                for options, target in asked
            ]

        reader = RecordReader([str(folder / f"{split}.json")], "--data-dir", ["sentence"], "--data-dir", self._reading)
        examples = [example for several in reader.read(convert) for example in several]
        self._notices += reader.notices()
        require(examples, f"{folder / split}.json holds no examples.")
        return examples

    def _instructions_for(self, task: str) -> list[str]:
        entries: Any = self._instructions.get(task)
        usable = [
            entry["instruction"]
            for entry in (entries if isinstance(entries, list) else ())
            if isinstance(entry, dict)
            and isinstance(entry.get("instruction"), str)
            and entry.get("instruction_type", "zero-shot") == "zero-shot"
        ]
        require(usable, f"--instruction-file {self._config.instruction_file} has no zero-shot instruction for {task}.")
        return usable if self._config.instruction_strategy == "multiple" else usable[:1]
