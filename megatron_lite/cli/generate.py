"""Generate text with a T5 or a Llama, under any layout. No rank holds more of the model than its share."""

import sys
from collections.abc import Sequence
from dataclasses import MISSING, dataclass
from functools import partial
from pathlib import Path

from megatron_lite.checkpoint.companions import stop_ids
from megatron_lite.checkpoint.loading import require_intact
from megatron_lite.checkpoint.stored_model import StoredModel
from megatron_lite.cli.model_flags import MODEL_GROUPS, ModelFlags
from megatron_lite.config.data import TokenizerConfig
from megatron_lite.config.decoding import DecodingConfig
from megatron_lite.config.flags import parse_flags
from megatron_lite.config.layout import ComputeConfig, LayoutConfig
from megatron_lite.config.options import Settings, flag_name, option
from megatron_lite.config.pairs import PromptConfig
from megatron_lite.config.reading import ReadingConfig
from megatron_lite.data.chat import Chat
from megatron_lite.data.examples import Example, read_examples
from megatron_lite.data.pair_encoder import PairEncoder
from megatron_lite.data.pairs import Pair, PairSamples
from megatron_lite.data.tokenizer import Tokenizer
from megatron_lite.distributed.groups import World
from megatron_lite.distributed.launch import is_first_rank, launch
from megatron_lite.distributed.rank import Task
from megatron_lite.errors import require
from megatron_lite.evaluation.generation import Generator
from megatron_lite.evaluation.scorer import answer_text, write_lines
from megatron_lite.models.blocks import Model
from megatron_lite.models.lora import freeze
from megatron_lite.pipeline.partition import partition_blocks
from megatron_lite.training.settings import TrainingSettings
from megatron_lite.training.trainer import Trainer
from megatron_lite.zero.engine import FROZEN

_WHOLE_PROMPT = 1 << 30
_FOR_FILES = ("source_field", "messages_field", *ReadingConfig.options())
_FOR_TRAINING = ("recompute", "checkpoint_act", "deepspeed", "compile", "hidden_dropout", "attention_dropout")


@dataclass(frozen=True, kw_only=True)
class GenerateConfig(Settings):
    """Generation."""

    load: str = option(MISSING, "A run's folder, one checkpoint, a Hugging Face folder or a hub model.")
    prompt: tuple[str, ...] = option((), "One prompt or several.")
    input: tuple[str, ...] = option((), "In place of that: files of records, of which --source-field is the prompt.")
    chat: bool = option(False, "Give each prompt as a user's turn, through the chat template.")
    output: str | None = option(None, "Write JSON Lines with source and prediction here, in place of printing.")
    micro_batch_size: int = option(8, "Prompts at a time on each replica.", aliases=("batch_size",), at_least=1)
    seed: int = option(1234, "Decides what is sampled.", at_least=0, below=2**63)

    def check(self) -> None:
        require(bool(self.prompt) != bool(self.input), "Give either --prompt TEXT or --input FILE.")
        inputs = [Path(name).expanduser().resolve() for name in self.input]
        require(
            not self.output or Path(self.output).expanduser().resolve() not in inputs,
            "--output would overwrite --input.",
        )


GROUPS = (GenerateConfig, DecodingConfig, PromptConfig, TokenizerConfig, LayoutConfig, ComputeConfig, *MODEL_GROUPS)


@dataclass(frozen=True)
class _Work:
    config: GenerateConfig
    settings: TrainingSettings
    model: Model
    stored: StoredModel
    tokenizer: Tokenizer
    generator: Generator
    pairs: Sequence[Pair]


def main(argv: Sequence[str]) -> None:
    launch(partial(_prepare, argv), [__name__])


def _prepare(argv: Sequence[str], world_size: int | None) -> Task:
    given = {"max_source_length": _WHOLE_PROMPT} | parse_flags(argv, GROUPS, "generate.py", __doc__)
    config, decoding = GenerateConfig.from_flags(given), DecodingConfig.from_flags(given)
    prompts = PromptConfig.from_flags(given)
    settings, flags = TrainingSettings.from_flags(given, world_size), ModelFlags(given)
    require(world_size is None or "-" not in config.input, "Ranks of a launcher cannot share standard input.")
    stored, notices = flags.open(config.load), flags.notices
    notices += [f"{flag_name(name)} has no effect on generation." for name in given if name.startswith(_FOR_TRAINING)]
    notices += [
        f"{flag_name(name)} has no effect without --input." for name in given if config.prompt and name in _FOR_FILES
    ]
    architecture, tokenizer = flags.architecture(stored), flags.required_tokenizer(stored)
    encoder = PairEncoder(tokenizer, prompts, decoding.max_target_length, has_encoder=architecture.family == "t5")
    pairs = encoder.encode(_examples(config, prompts, encoder, notices))
    if cut := sum(pair.is_source_cut for pair in pairs):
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
    facts = settings.facts() | {"the decoding": str(decoding), "the prompts": PairSamples(pairs, False).fingerprint()}
    facts |= {"the model": str(architecture), "the weights": stored.weights.fingerprint()}
    work = _Work(config, settings, model, stored, tokenizer, generator, pairs)
    return Task(partial(_generate, work), layout.world_size, str(compute.device), compute.timeout(layout), facts)


def _examples(
    config: GenerateConfig, prompts: PromptConfig, encoder: PairEncoder, notices: list[str]
) -> list[Example | Chat]:
    examples: list[Example | Chat] = [Example(prompt, "") for prompt in config.prompt]
    if config.input:
        examples = read_examples(config.input, "--input", prompts, None, None, lambda: encoder.template, notices)
        require(examples, f"--input {' '.join(config.input)} holds no prompts.")
    if not config.chat:
        return examples
    return [
        encoder.template.prompt([{"role": "user", "content": each.source}]) if isinstance(each, Example) else each
        for each in examples
    ]


def _generate(work: _Work, world: World) -> None:
    settings, config = work.settings, work.config
    trainer = Trainer(work.model, world, settings.layout, settings.compute, settings.optimizer, adapt=freeze)
    require_intact(work.stored, world.group)
    trainer.engine.load(FROZEN, work.stored.weights)
    own = work.generator.generate(trainer, [pair.source for pair in work.pairs], config.micro_batch_size)
    trainer.engine.wait()
    tokens = {number: each for share in trainer.context.zero.gather_objects(own) for number, each in share.items()}
    if world.rank:
        return
    texts = [answer_text(tokens[number], work.generator, work.tokenizer) for number in range(len(work.pairs))]
    if config.output is None:
        print(*texts, sep="\n", flush=True)
        return
    rows = (
        {"source": work.tokenizer.decode(pair.source.tolist()), "prediction": text, "ids": tokens[number]}
        for number, (pair, text) in enumerate(zip(work.pairs, texts, strict=True))
    )
    write_lines(Path(config.output).expanduser(), rows)
