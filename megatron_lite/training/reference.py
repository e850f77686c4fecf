"""DPO's reference log-probability of each answer, which the run's own engine computes before it trains.

Checkpoints keep the numbers by each sequence's digest, so the reference's weights are needed again only for new pairs.
"""

import time
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
import torch

from megatron_lite.checkpoint.adapters import changed_options
from megatron_lite.checkpoint.carried import source_name
from megatron_lite.checkpoint.growing import grown
from megatron_lite.checkpoint.stored_model import ModelRecord, StoredModel
from megatron_lite.config.fp8 import FP8_OPTIONS
from megatron_lite.config.settings import TrainingSettings
from megatron_lite.data.pretrain.splits import Datasets
from megatron_lite.data.samples import Samples
from megatron_lite.data.sft.dataset import SftDataset
from megatron_lite.distributed.collectives import all_reduce
from megatron_lite.distributed.device import to_device
from megatron_lite.training.batches import forward_rounds, make_micro_batches
from megatron_lite.training.engine import TrainEngine
from megatron_lite.training.load_plan import LoadPlan
from megatron_lite.utils.console import warn
from megatron_lite.utils.errors import UserError, require
from megatron_lite.utils.files import write_atomically
from megatron_lite.utils.seeds import derive_seed

LOG_PROBS_FILE = "reference_log_probs.bin"
_RECORD = np.dtype([("digest", "<u8"), ("log_prob", "<f8")])
_SECONDS_BETWEEN_LINES = 60

_OpenModel = Callable[[str, str], StoredModel]  # takes a name and the flag that gave it


@dataclass(frozen=True)
class Reference:
    """What a run knows of its reference, and what it has yet to compute."""

    origin: Mapping[str, Any]  # its "name" and "fingerprint", which are None for random weights
    known: Mapping[int, float]
    unscored: SftDataset
    model: StoredModel | None  # whose weights score those; None for the run's own first weights
    partial_file: Path | None = None  # in --save. It lets a pass that was stopped go on.

    def describe(self) -> str:
        return f"{self.origin['fingerprint']}, with {len(self.unscored.examples):,} pairs to score"

    def complete(self, engine: TrainEngine, micro_batch_size: int, report: Callable[[str], None]) -> dict[int, float]:
        """Returns all log-probabilities. Every rank calls this, while its engine has the reference's weights."""
        log_probs, pairs = dict(self.known), self.unscored.examples
        started = reported = time.perf_counter()
        for numbers in forward_rounds(range(len(pairs)), micro_batch_size, engine.mesh):
            if time.perf_counter() - reported > _SECONDS_BETWEEN_LINES:
                report(f"The reference has scored {numbers[0]:,} of {len(pairs):,} pairs.")
                self._keep(log_probs, engine)
                reported = time.perf_counter()
            digests = [sequence.digest for number in numbers for sequence in pairs[number].sequences]
            log_probs.update(zip(digests, self._score(engine, numbers, micro_batch_size), strict=True))
        if reported > started:  # the pass was long, and the first checkpoint may be far off
            self._keep(log_probs, engine)
        if pairs:
            report(f"The reference has scored {len(pairs):,} pairs in {time.perf_counter() - started:,.2f} s.")
        return log_probs

    def _keep(self, log_probs: Mapping[int, float], engine: TrainEngine) -> None:
        if self.partial_file and engine.mesh.world.rank == 0:
            try:
                write_atomically(self.partial_file, log_probs_file(log_probs), fsync=True)
            except OSError as error:
                warn(f"Cannot write {self.partial_file} ({error.strerror}), so a stop would lose the reference's pass.")

    def _score(self, engine: TrainEngine, numbers: Sequence[int], micro_batch_size: int) -> list[float]:
        mesh = engine.mesh
        batches = make_micro_batches(self.unscored, numbers, micro_batch_size, mesh.dp, mesh.pp.size)
        results = engine.outputs(batches)
        scores = torch.zeros(len(numbers), 2, dtype=torch.float64, device=mesh.device)
        if results and mesh.tp.rank == mesh.cp.rank == 0:
            for batch, (of_batch,) in zip(batches, results, strict=True):
                real = np.array(batch.real_indices, np.int64)
                scores.index_copy_(0, to_device(real - numbers[0], mesh.device), of_batch[: len(real)])
        all_reduce(scores, mesh.world.group).wait()
        log_probs = scores.flatten().cpu().tolist()
        require(
            np.isfinite(log_probs).all(),
            "The reference gives some answers no finite log-probability. Its weights are damaged, or overflow --fp16.",
        )
        return log_probs


def plan_reference(
    plan: LoadPlan,
    settings: TrainingSettings,
    record: ModelRecord,
    only_evaluates: bool,
    open_model: _OpenModel,
    reads: Iterable[tuple[SftDataset, range]],
) -> Reference:
    """Finds the reference, and the pairs that it has yet to score.

    `record` describes the run's model, and `reads` are the positions that the run will read in each split.
    """
    stored, given = plan.stored, settings.preferences.reference_model
    # An evaluation of a DPO run keeps that run's reference, or all its rewards would be 0.
    goes_on = plan.resumes or (only_evaluates and not given)
    run = stored if stored and goes_on and stored.state and stored.state.get("reference") else None
    model = _given_reference(stored, given, open_model) if given and not run else None
    origin = run.state["reference"] if run and run.state else _origin(model or stored)
    partial_file = _partial_file(origin, settings, record)
    known = _read_log_probs(partial_file) if partial_file and partial_file.exists() else {}
    known |= _read_log_probs(run.folder / LOG_PROBS_FILE) if run else {}  # its checksum is compared before any step
    unscored = _unscored(reads, known)
    if run and unscored.examples:
        model = _reopened(run, origin, given, open_model)
    elif run and given and Path(given).expanduser().exists():  # it is not needed, but must not be another
        _reopened(run, origin, given, open_model)
    return Reference(origin, known, unscored, model, partial_file)


def with_reference(data: Datasets, log_probs: Mapping[int, float]) -> Datasets:
    def attach(samples: Samples) -> Samples:
        assert isinstance(samples, SftDataset)
        return replace(samples, reference_log_probs=log_probs)

    return data.wrapped(attach)


def log_probs_file(log_probs: Mapping[int, float]) -> bytes:
    return np.fromiter(log_probs.items(), _RECORD, len(log_probs)).tobytes()


def _read_log_probs(path: Path) -> dict[int, float]:
    try:
        return dict(np.fromfile(path, _RECORD).tolist())
    except OSError as error:
        raise UserError(f"Cannot read {path}: {error.strerror}.") from None


def _partial_file(origin: Mapping[str, Any], settings: TrainingSettings, record: ModelRecord) -> Path | None:
    """Returns the file of an unfinished pass. Its name hashes all that the numbers depend on."""
    save, compute = settings.checkpoint.save_folder, settings.compute
    if save is None or origin["name"] is None:
        return None
    rounding = [getattr(compute, name) for name in ("precision", *FP8_OPTIONS)]
    causes = origin["fingerprint"], sorted(record.config.items()), rounding
    return save / f"reference-{derive_seed(repr(causes)):016x}.bin"


def _origin(model: StoredModel | None) -> dict[str, Any]:
    if model is None:
        return {"name": None, "fingerprint": None}
    return {"name": source_name(str(model.folder)), "fingerprint": model.weights.fingerprint()}


def _unscored(reads: Iterable[tuple[SftDataset, range]], known: Mapping[int, float]) -> SftDataset:
    pairs, packing = [], None
    for samples, positions in reads:
        packing = samples.packing
        read = (samples.examples[number] for number in _numbers_read(samples, positions))
        pairs += [pair for pair in read if any(sequence.digest not in known for sequence in pair.sequences)]
    return SftDataset(pairs, has_encoder=False, packing=packing)


def _numbers_read(samples: SftDataset, positions: range) -> Sequence[int]:
    numbers: dict[int, None] = {}
    for position in positions:
        numbers[samples.number_at(position)] = None
        if len(numbers) == len(samples.examples):
            break
    return list(numbers)


def _given_reference(start: StoredModel | None, name: str, open_model: _OpenModel) -> StoredModel:
    if start is None:
        raise UserError("--reference-model is compared with a trained model. Add --load.")
    model = open_model(name, "--reference-model")
    changes = changed_options(start.record, model.record)
    require(
        not changes,
        f"--reference-model {name} runs in the trained model's place, so it needs its architecture. It has "
        f"{', '.join(changes[:5])}.",
    )
    return model


def _reopened(run: StoredModel, origin: Mapping[str, Any], given: str | None, open_model: _OpenModel) -> StoredModel:
    if run.base and not given and run.base.weights.fingerprint() == origin["fingerprint"]:
        return run.base
    need = f"This launch reads pairs that the reference of the run in {run.folder} has not scored."
    require(
        origin["name"],
        f"{need} That run began with random weights, which are not kept. Start anew with --finetune and a new --save.",
    )
    advice = "Give the model that the run began with as --reference-model, with any flags that trimmed or upcycled it."
    try:
        model = open_model(given or origin["name"], "--reference-model")
    except UserError as error:
        raise UserError(str(error) if given else f"{need} It was {origin['name']}. {advice}") from None
    require(
        not model.weights.tensors or model.weights.fingerprint() == origin["fingerprint"],  # a dry run has none
        f"{model.folder} holds other weights than the reference of the run in {run.folder}. {advice}",
    )
    return grown(model, run.record.config["vocab_size"])
