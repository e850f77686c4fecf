"""Generate text with a T5 or a Llama, under any layout. No rank holds more of the model than its share."""

import os
import sys
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from tqdm import tqdm

from megatron_lite.checkpoint.companions import stop_ids
from megatron_lite.checkpoint.loading import require_intact
from megatron_lite.checkpoint.stored_model import StoredModel
from megatron_lite.cli.model_flags import ModelFlags
from megatron_lite.config.architecture import Architecture
from megatron_lite.config.commands import COMMANDS
from megatron_lite.config.decoding import DecodingConfig
from megatron_lite.config.options import idle_notices
from megatron_lite.config.pairs import PromptConfig
from megatron_lite.config.reading import ReadingConfig
from megatron_lite.config.tools import GenerateConfig
from megatron_lite.data.chat.conversation import Conversation
from megatron_lite.data.chat.template import Chat
from megatron_lite.data.examples import Example, ExampleReader
from megatron_lite.data.pair_encoder import PairEncoder
from megatron_lite.data.pairs import Pair, PairSamples
from megatron_lite.data.readers.files import find_input_files
from megatron_lite.data.tokenizer import Tokenizer
from megatron_lite.distributed.groups import World
from megatron_lite.distributed.launch import launch
from megatron_lite.distributed.rank import Task
from megatron_lite.distributed.seat import is_first_rank
from megatron_lite.errors import UserError, require
from megatron_lite.evaluation.generation import Generator
from megatron_lite.evaluation.scorer import answer_text, write_lines
from megatron_lite.models.blocks import Model
from megatron_lite.models.lora import freeze
from megatron_lite.pipeline.partition import partition_blocks
from megatron_lite.training.settings import TrainingSettings
from megatron_lite.training.trainer import Trainer
from megatron_lite.zero.engine import FROZEN

_WHOLE_PROMPT = 1 << 30
_BATCHES_PER_ROUND = 16  # on each rank of a pipeline. A round is grouped by length, and written when it ends.
_FOR_FILES = ("source_field", "messages_field", *ReadingConfig.options())
_FOR_TRAINING = ("recompute", "checkpoint_act", "deepspeed", "compile", "grad_", "hidden_dropout", "attention_dropout")


@dataclass(frozen=True)
class _Work:
    config: GenerateConfig
    settings: TrainingSettings
    architecture: Architecture
    model: Model
    stored: StoredModel
    tokenizer: Tokenizer
    generator: Generator
    pairs: Sequence[Pair]

    def facts(self) -> dict[str, str]:
        return self.settings.facts() | {
            "the decoding": f"{self.generator.config} with seed {self.config.seed}",
            "the batch size": str(self.config.micro_batch_size),
            "the prompts": PairSamples(self.pairs, False).fingerprint(),
            "the model": str(self.architecture),
            "the weights": self.stored.weights.fingerprint(),
        }


def main(argv: Sequence[str]) -> None:
    launch(partial(_prepare, argv), [__name__])


def _prepare(argv: Sequence[str], world_size: int | None) -> Task:
    given = {"max_source_length": _WHOLE_PROMPT} | COMMANDS["generate"].parse(argv)
    config, decoding = GenerateConfig.from_flags(given), DecodingConfig.from_flags(given)
    prompts = PromptConfig.from_flags(given)
    settings = TrainingSettings.from_flags(given, world_size)
    flags = ModelFlags(given | {"attention_dropout": 0.0})  # or layouts that cannot train with it would be refused
    require(world_size is None or "-" not in config.input, "Ranks of a launcher cannot share standard input.")
    stored, notices = flags.open(config.load), flags.notices
    idle = [
        (True, _FOR_TRAINING, "on generation"),
        (config.prompt, _FOR_FILES, "without --input"),
        (not decoding.samples, ("seed",), "without sampling"),
        *settings.layout.idle_rules(),
    ]
    notices += idle_notices(given, idle)
    flags.review_decoding(stored)
    architecture, tokenizer = flags.architecture(stored), flags.required_tokenizer(stored)
    has_encoder = architecture.family == "t5"
    examples = _examples(config, prompts, ExampleReader(prompts, tokenizer, has_encoder, flags.chat_template), notices)
    has_chats = any(isinstance(example, Chat) for example in examples)
    notices += idle_notices(given, [(not has_chats, ("chat_template",), "without --chat")])
    pairs = PairEncoder(tokenizer, prompts, decoding.max_target_length, has_encoder).encode(examples)
    if cut := sum(pair.source_tokens_cut > 0 for pair in pairs):
        notices.append(f"{cut:,} prompts were cut at --max-source-length.")
    model = flags.for_pairs(architecture, pairs, decoding)
    model.check_layout(settings.layout)
    partition_blocks(model.blocks(), settings.layout)
    stored.weights.require_match(model.logical_tensors())
    if is_first_rank():
        sys.stderr.writelines(f"note: {notice}\n" for notice in notices)
        if config.output:
            write_lines(Path(config.output).expanduser(), (), keep=True)  # a bad path shows before the work
    stops = stop_ids(*flags.record(stored, architecture), tokenizer)
    generator = Generator(decoding, architecture.vocab_size, stops, config.seed)
    layout, compute = settings.layout, settings.compute
    work = _Work(config, settings, architecture, model, stored, tokenizer, generator, pairs)
    facts = work.facts() if world_size else {}
    task = partial(_generate, work)
    return Task(task, layout.world_size, str(compute.device), compute.timeout(layout), facts, compute.share_gpus)


def _examples(
    config: GenerateConfig, prompts: PromptConfig, reader: ExampleReader, notices: list[str]
) -> list[Example | Chat]:
    examples: list[Example | Chat] = [Example(prompt, "") for prompt in config.prompt]
    if config.input:
        files = {Path(file.path).resolve() for file in find_input_files(config.input, "--input", prompts.input_format)}
        is_input = config.output and Path(config.output).expanduser().resolve() in files
        require(not is_input, f"--output {config.output} is part of --input, and would be overwritten.")
        examples = reader.read(config.input, "--input", None, None, notices)
        require(examples, f"--input {' '.join(config.input)} holds no prompts.")
    if not config.chat:
        return examples
    return [
        reader.template.prompt(Conversation([{"role": "user", "content": each.source}]))
        if isinstance(each, Example)
        else each
        for each in examples
    ]


def _generate(work: _Work, world: World) -> None:
    settings, config = work.settings, work.config
    trainer = Trainer(work.model, world, settings.layout, settings.compute, settings.optimizer, adapt=freeze)
    require_intact(work.stored, world.group)
    trainer.engine.load(FROZEN, work.stored.weights)
    replicas, numbers = trainer.context.zero, range(len(work.pairs))
    per_round = _BATCHES_PER_ROUND * config.micro_batch_size * replicas.size * settings.layout.pp
    is_hidden = bool(world.rank or config.output is None) or None  # None: unless it would reach a terminal
    with tqdm(total=len(numbers), unit=" prompts", leave=False, disable=is_hidden) as progress:
        for first in numbers[::per_round]:
            prompts = {number: work.pairs[number].source for number in numbers[first : first + per_round]}
            tokens = replicas.merge_entries(work.generator.generate(trainer, prompts, config.micro_batch_size))
            if world.rank == 0:
                _write(work, tokens, is_first=first == 0)
            progress.update(len(prompts))
    trainer.engine.wait()


def _write(work: _Work, tokens: Mapping[int, list[int]], is_first: bool) -> None:
    texts = {number: answer_text(tokens[number], work.generator, work.tokenizer) for number in sorted(tokens)}
    if work.config.output is None:
        try:
            print(*texts.values(), sep="\n", flush=True)
        except BrokenPipeError:
            os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())  # or the flush at exit fails too
            raise UserError("Standard output was closed, so the other prompts go unanswered.") from None
        return
    rows = (
        {"source": work.tokenizer.decode(work.pairs[number].source.tolist()), "prediction": text, "ids": tokens[number]}
        for number, text in texts.items()
    )
    write_lines(Path(work.config.output).expanduser(), rows, keep=not is_first)
