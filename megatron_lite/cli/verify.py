"""Show that a training command's layout equals one process, on a scaled-down model and this hardware."""

from collections.abc import Sequence
from dataclasses import replace

from megatron_lite.config.commands import VERIFY
from megatron_lite.config.settings import PretrainSettings
from megatron_lite.data.pretrain.document_mask import DocumentMaskDataset
from megatron_lite.data.samples import MockSamples
from megatron_lite.distributed.launch import launch
from megatron_lite.distributed.rank import Task
from megatron_lite.models.family import Transformer
from megatron_lite.pipeline.partition import partition_model, teacher_layout
from megatron_lite.planning.auto_layout import settle_layout
from megatron_lite.sharding.freezing import frozen_tensors
from megatron_lite.training.model_source import named_model
from megatron_lite.training.optimizer_checks import trained_tensors
from megatron_lite.training.teacher import attach_teacher, set_teacher
from megatron_lite.training.verify import verification_task
from megatron_lite.utils.errors import require

_DOCUMENT_LENGTH = 8


def main(argv: Sequence[str]) -> None:
    launch(lambda environment: _task(VERIFY.resolve(argv, environment)), [__name__])


def _task(settings: PretrainSettings) -> Task:
    full_size = named_model(settings)
    attach_teacher(full_size, settings, None, [], only_architecture=True)
    settings, _ = settle_layout(full_size, settings)
    partition_model(full_size, settings.layout)
    # Patterns are checked here, as they may name layers that the scaled-down model lacks.
    trained_tensors(full_size, None, frozen_tensors(full_size.unsplit(), settings.optimizer.freeze), settings.optimizer)
    model = full_size.scaled_down(settings.layout)
    if isinstance(full_size.teacher, Transformer):
        teacher = full_size.teacher.scaled_down(teacher_layout(full_size.teacher, settings.layout))
        set_teacher(model, teacher, settings.distillation, model.config.vocab_size)
    samples = model.mock_samples(settings.run.seed)
    if settings.data.eod_flags:  # they choose other attention kernels, which must be checked too
        require(not model.is_encoder_decoder, f"{settings.data.eod_flags[0]} is for causal language models.")
        documents = MockSamples(
            model.seq_length, model.config.vocab_size, settings.run.seed, document_length=_DOCUMENT_LENGTH
        )
        samples = DocumentMaskDataset(documents, replace(settings.data, eod_id=0))
    return verification_task(model, samples, settings)
