"""Generate text with a T5 or a Llama, under any layout. No rank holds more of the model than its shard."""

import sys
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from tqdm import tqdm

from megatron_lite.checkpoint.stored_model import StoredModel
from megatron_lite.checkpoint.tokenizer_files import stop_ids
from megatron_lite.config.commands import GENERATE
from megatron_lite.config.options import UnusedFlagRule
from megatron_lite.config.reading import ReadingConfig
from megatron_lite.config.resolve import Environment
from megatron_lite.config.settings import GenerateSettings
from megatron_lite.config.sft import PromptConfig
from megatron_lite.config.tools import GenerateConfig
from megatron_lite.data.readers.files import find_input_files
from megatron_lite.data.sft.chat.conversation import Conversation
from megatron_lite.data.sft.chat.template import Chat
from megatron_lite.data.sft.dataset import SftDataset
from megatron_lite.data.sft.encoder import SftEncoder
from megatron_lite.data.sft.example import SftExample
from megatron_lite.data.sft.examples import ExampleReader, TextExample
from megatron_lite.data.tokenizers.tokenizer import Tokenizer
from megatron_lite.distributed.launch import launch
from megatron_lite.distributed.mesh import World
from megatron_lite.distributed.rank import Task
from megatron_lite.distributed.rank_info import is_first_rank
from megatron_lite.generation.generator import Generator
from megatron_lite.generation.scorer import answer_text
from megatron_lite.models.family import Transformer
from megatron_lite.pipeline.partition import partition_model
from megatron_lite.training.fp8 import check_fp8_model
from megatron_lite.training.inference import TRAINING_OPTIONS, frozen_engine, inference_source
from megatron_lite.utils.console import print_result
from megatron_lite.utils.errors import require
from megatron_lite.utils.files import write_lines

_FOR_FILES = ("source_field", "messages_field", *ReadingConfig.options())


@dataclass(frozen=True, kw_only=True)
class _GenerationJob:
    settings: GenerateSettings
    model: Transformer
    stored: StoredModel
    tokenizer: Tokenizer
    generator: Generator
    prompts: Sequence[SftExample]

    def signature(self) -> dict[str, str]:
        return self.settings.signature() | {
            "the decoding": f"{self.generator.config} with seed {self.settings.generate.seed}",
            "the batch size": str(self.settings.generate.micro_batch_size),
            "the prompts": SftDataset(self.prompts, False).fingerprint(),
            "the model": str(self.model.config),
            "the weights": self.stored.weights.fingerprint(),
        }


def main(argv: Sequence[str]) -> None:
    launch(lambda environment: _task(GENERATE.resolve(argv, environment), environment), [__name__])


def _task(settings: GenerateSettings, environment: Environment) -> Task:
    config, decoding = settings.generate, settings.decoding
    has_launcher = environment.world_size is not None
    require(not has_launcher or "-" not in config.input, "Ranks of a launcher cannot share standard input.")
    source = inference_source(settings)
    stored = source.open(config.load)
    notices = source.notices
    notices += settings.notices
    source.review_decoding(stored, decoding)
    architecture, tokenizer = source.architecture(stored), source.required_tokenizer(stored)
    has_encoder = source.family(stored).model.is_encoder_decoder
    reader = ExampleReader(settings.prompts, tokenizer, has_encoder, source.chat_template)
    examples = _examples(config, settings.prompts, reader, notices)
    notices += settings.unused_flag_notices(
        UnusedFlagRule(True, TRAINING_OPTIONS, "on generation"),
        UnusedFlagRule(not stored.record.config.get("num_experts"), ["compile"], "on a dense model's generation"),
        UnusedFlagRule(config.prompt, _FOR_FILES, "without --input"),
        UnusedFlagRule(not decoding.samples, ["seed"], "without sampling"),
        UnusedFlagRule(not any(isinstance(each, Chat) for each in examples), ["chat_template"], "without --chat"),
        *settings.layout.unused_flag_rules(),
    )
    prompts = SftEncoder(tokenizer, settings.prompts, decoding.max_target_length, has_encoder).encode(examples)
    if cut := sum(prompt.source_tokens_cut > 0 for prompt in prompts):
        notices.append(f"{cut:,} prompts were cut at --max-source-length.")
    model = source.for_examples(stored, architecture, prompts, decoding.max_target_length)
    partition_model(model, settings.layout)
    stored.weights.require_match(model.logical_tensors())
    notices += check_fp8_model(model, settings.compute)
    if is_first_rank():
        sys.stderr.writelines(f"note: {notice}\n" for notice in notices)
        if config.output:
            write_lines(Path(config.output).expanduser(), (), append=True)  # a bad path shows before the work
    stops = stop_ids(*source.record(stored, architecture), tokenizer)
    generator = Generator(decoding, architecture.vocab_size, stops, config.seed)
    job = _GenerationJob(
        settings=settings, model=model, stored=stored, tokenizer=tokenizer, generator=generator, prompts=prompts
    )
    return Task.on_layout(partial(_generate, job), settings, job.signature() if has_launcher else {})


def _examples(
    config: GenerateConfig, prompts: PromptConfig, reader: ExampleReader, notices: list[str]
) -> list[TextExample | Chat]:
    examples: list[TextExample | Chat] = [TextExample(prompt, "") for prompt in config.prompt]
    if config.input:
        files = {Path(file.path).resolve() for file in find_input_files(config.input, "--input", prompts.input_format)}
        is_input = config.output and Path(config.output).expanduser().resolve() in files
        require(not is_input, f"--output {config.output} is part of --input, and would be overwritten.")
        examples = reader.read(config.input, "--input", None, None, lambda notice: notices.append(f"--input: {notice}"))
        require(examples, f"--input {' '.join(config.input)} holds no prompts.")
    if not config.chat:
        return examples
    return [
        reader.template.prompt(Conversation([{"role": "user", "content": each.source}]))
        if isinstance(each, TextExample)
        else each
        for each in examples
    ]


def _generate(job: _GenerationJob, world: World) -> None:
    settings, config = job.settings, job.settings.generate
    engine = frozen_engine(job.model, job.stored, settings, world)
    prompts = {number: prompt.source for number, prompt in enumerate(job.prompts)}
    # With None, tqdm shows the bar only on a terminal.
    is_hidden = True if world.rank != 0 or config.output is None else None
    with tqdm(total=len(prompts), unit=" prompts", leave=False, disable=is_hidden) as progress:
        for tokens in job.generator.in_rounds(engine, prompts, config.micro_batch_size):
            if world.rank == 0:
                _write(job, tokens, is_first=0 in tokens)
            progress.update(len(tokens))
    engine.zero.wait()


def _write(job: _GenerationJob, tokens: Mapping[int, list[int]], is_first: bool) -> None:
    texts = {number: answer_text(tokens[number], job.generator, job.tokenizer) for number in sorted(tokens)}
    if job.settings.generate.output is None:
        print_result("\n".join(texts.values()))
        return
    rows = (
        {
            "source": job.tokenizer.decode(job.prompts[number].source.tolist()),
            "prediction": text,
            "ids": tokens[number],
        }
        for number, text in texts.items()
    )
    write_lines(Path(job.settings.generate.output).expanduser(), rows, append=not is_first)
