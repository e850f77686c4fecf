"""What the ranks do for lm-evaluation-harness. They get token ids, and do not import it."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np
from tqdm import tqdm

from megatron_lite.checkpoint.stored_model import StoredModel
from megatron_lite.config.settings import HarnessSettings
from megatron_lite.distributed.mesh import World
from megatron_lite.generation.generator import Generator
from megatron_lite.generation.likelihood import Continuation, log_likelihoods
from megatron_lite.models.family import Transformer
from megatron_lite.training.inference import frozen_engine

Prompts = Mapping[int, np.ndarray]  # by the number of their request


@dataclass(frozen=True)
class ScoredModel:
    settings: HarnessSettings
    model: Transformer
    stored: StoredModel


def score_on_rank(job: ScoredModel, continuations: Sequence[Continuation], world: World) -> list[tuple[float, bool]]:
    engine = frozen_engine(job.model, job.stored, job.settings, world)
    batch_size = job.settings.harness.micro_batch_size
    with _progress_bar(len(continuations), world) as progress:
        results = log_likelihoods(engine, continuations, job.model.is_encoder_decoder, batch_size, progress.update)
    engine.zero.wait()
    return results


def generate_on_rank(
    job: ScoredModel, groups: Sequence[tuple[Generator, Prompts]], world: World
) -> dict[int, list[int]]:
    engine = frozen_engine(job.model, job.stored, job.settings, world)
    results: dict[int, list[int]] = {}
    with _progress_bar(sum(len(prompts) for _, prompts in groups), world) as progress:
        for generator, prompts in groups:
            for tokens in generator.in_rounds(engine, prompts, job.settings.harness.micro_batch_size):
                results |= tokens
                progress.update(len(tokens))
    engine.zero.wait()
    return results


def _progress_bar(total: int, world: World) -> tqdm:
    # With None, tqdm shows the bar only on a terminal.
    return tqdm(total=total, unit=" requests", leave=False, disable=True if world.rank else None)
