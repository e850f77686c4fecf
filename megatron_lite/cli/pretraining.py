"""What the two pretraining commands do alike: settle the model and its start, or fall back on the built-in sample."""

from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

from megatron_lite.cli.model_flags import ModelFlags
from megatron_lite.config.data import DATA_OPTIONS, DataConfig
from megatron_lite.data.builtin_sample import SAMPLE_VOCAB_SIZE, build_sample
from megatron_lite.data.datasets import Datasets, open_datasets
from megatron_lite.errors import require
from megatron_lite.models.families import FAMILIES
from megatron_lite.training.job import Job, plan_job
from megatron_lite.training.settings import TrainingSettings
from megatron_lite.training.start import sparing_the_run


class Pretraining:
    def __init__(self, given: Mapping[str, Any], family: str, scratch: Path, world_size: int | None) -> None:
        naming = ("model", "load", "pretrained_checkpoint", *FAMILIES[family].config.shape_options)
        names_model = any(name in given for name in naming)
        is_demo = not any(given.get(name) for name in (*DATA_OPTIONS, "train_data", "valid_data"))
        or_text = " or --train-data FILE" * (family == "llama")
        no_data = f"There is no data to train on. Give --data-path PREFIX{or_text}, or try out --mock-data."
        require(not (is_demo and names_model), no_data)
        self.given = given = sparing_the_run(_with_sample(given, scratch) if is_demo else given)
        self.settings, self.data = TrainingSettings.from_flags(given, world_size), DataConfig.from_flags(given)
        self._flags = flags = ModelFlags(given, family)
        self._start, self.notices = flags.start(), flags.notices
        start = self._start
        if is_demo and start.state:  # only the demo itself resumes on the sample
            sample = open_datasets(self.data, 1, SAMPLE_VOCAB_SIZE, 0).fingerprint
            require(start.state["data"]["data"] == sample, f"{start.name} holds a run of yours. {no_data}")
        elif is_demo:
            self.notices.append(
                "No model or data was named, so this trains the tiny preset briefly on a built-in sample."
            )
        elif not (names_model or start.stored):
            self.notices.append("No model was named, so this trains the tiny preset. See --model and --load.")
        self.model, self.tokenizer = flags.for_pretraining(start.stored), flags.tokenizer_for(start.stored)

    def job(self, open_data: Callable[..., Datasets]) -> Job:
        record, companions = self._flags.record(self._start.stored, self.model.config)
        return plan_job(
            self.settings, self._start, self.model, record, companions, open_data, self.tokenizer, self.notices
        )


def _with_sample(given: Mapping[str, Any], scratch: Path) -> dict[str, Any]:
    require("tokenizer" not in given, "--tokenizer was given without data. Add --data-path PREFIX.")
    prefix, tokenizer = build_sample(scratch)
    demo: dict[str, Any] = {"lr": 3e-3, "split": "95,5,0", "seq_length": 128}
    if "eval_interval_epochs" not in given:
        demo["eval_interval"] = 50
    if not {"micro_batch_size", "global_batch_size"} & set(given):
        demo["micro_batch_size"] = 2
    if not {"train_samples", "train_tokens", "train_epochs"} & set(given):
        demo["train_iters"] = 100
    return demo | dict(given) | {"data_path": (prefix,), "tokenizer": tokenizer}
