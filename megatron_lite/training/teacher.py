"""Opens --teacher, checks it against the student, and joins the two."""

from dataclasses import replace
from pathlib import Path

from megatron_lite.checkpoint.growing import grown
from megatron_lite.checkpoint.loading import open_model
from megatron_lite.checkpoint.stored_model import StoredModel
from megatron_lite.checkpoint.tokenizer_files import own_tokenizer
from megatron_lite.config.distillation import DistillationConfig
from megatron_lite.config.settings import TrainingSettings
from megatron_lite.data.indexed.meta import TokenizerIdentity
from megatron_lite.data.tokenizers.tokenizer import Tokenizer
from megatron_lite.layers.distillation import Distillation, Teaching
from megatron_lite.models.family import Transformer
from megatron_lite.models.registry import family_named
from megatron_lite.utils.errors import require

TEACHER_IS_UNPLANNED = (
    "The planner does not count a --teacher's memory and time. Give the layout, and check it with --dry-run."
)


def attach_teacher(
    student: Transformer,
    settings: TrainingSettings,
    tokenizer: Tokenizer | None,
    notices: list[str],
    only_architecture: bool = False,
) -> StoredModel | None:
    """Gives the student its teacher and its objective if the settings name one, and returns the teacher's weights.

    With `only_architecture`, no weights are fetched and the tokenizers are not compared.
    """
    config = settings.distillation
    if config.teacher is None:
        return None
    require(settings.given_layout is None, TEACHER_IS_UNPLANNED)
    given = f"--teacher {config.teacher}"
    save = settings.checkpoint.save_folder
    require(
        not (save and save.resolve() == Path(config.teacher).expanduser().resolve()),
        f"{given} is this run's --save, so each launch would have another teacher. Name one step's folder.",
    )
    stored = open_model(config.teacher, "--teacher", needs_weights=not (only_architecture or settings.cluster.dry_run))
    family = family_named(stored.record.family)
    require(
        family.model.is_encoder_decoder == student.is_encoder_decoder,
        f"{given} is a {family.name} model. Either both it and the student have an encoder, or neither.",
    )
    if stored.weights.tensors:  # a dry run needs none
        stored.weights.require_match(family.stored_model(stored.record.config).logical_tensors())
    own = family.stored_config(stored.record.config)
    rows = student.config.vocab_size
    shared = rows if only_architecture else _shared_vocabulary(given, stored, rows, tokenizer, notices)
    if own.context_length and student.seq_length > own.context_length:
        notices.append(f"Samples can have {student.seq_length:,} tokens, but {given} knows {own.context_length:,}.")
    # With as many rows as the student's, each rank has the same part of both vocabularies.
    architecture = replace(own.without_dropout(), vocab_size=rows)
    set_teacher(student, family.model(architecture, student.seq_length, student.target_length), config, shared)
    notices += [f"{given}: {notice}" for notice in stored.notices]
    notices += settings.unused_flag_notices(*config.unused_flag_rules())
    return grown(stored, rows)


def set_teacher(student: Transformer, teacher: Transformer, config: DistillationConfig, vocab_size: int) -> None:
    teacher.objective = Teaching()
    student.teacher, student.objective = teacher, Distillation(config, vocab_size)


def _shared_vocabulary(
    given: str, teacher: StoredModel, student_rows: int, tokenizer: Tokenizer | None, notices: list[str]
) -> int:
    """Returns how many tokens both models have. One tokenizer's models are often padded to different sizes."""
    rows, own = teacher.record.config["vocab_size"], own_tokenizer(teacher)
    shared, sizes = min(rows, student_rows), f"{given} has {rows:,} tokens, and the student {student_rows:,}."
    if not (own and tokenizer):
        lacking = "the student" if own else "the teacher"
        require(rows == student_rows, f"{sizes} As {lacking} has no tokenizer, nothing shows that the rest is padding.")
        notices.append(f"As {lacking} has no tokenizer, nothing shows that its ids mean the same as the other's.")
        return shared
    teachers, students = (TokenizerIdentity.of(each, probes_all=True) for each in (own, tokenizer))
    if difference := teachers.compare(students, f"{given} has another tokenizer than the student"):
        notices.append(difference)
    require(
        tokenizer.vocab_size <= rows,
        f"{sizes} The student's tokenizer has {tokenizer.vocab_size:,}, so the teacher cannot read its text.",
    )
    if rows != student_rows:
        notices.append(f"{sizes} Their distributions are compared over the first {shared:,}.")
    return shared
