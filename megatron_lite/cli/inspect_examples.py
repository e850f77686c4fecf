"""Show fine-tuning examples as the model sees them, with the trained tokens marked."""

from collections.abc import Iterator, Sequence
from itertools import groupby

from megatron_lite.checkpoint.tokenizer_files import stop_ids
from megatron_lite.config.commands import INSPECT_EXAMPLES
from megatron_lite.data.sft.example import SftExample
from megatron_lite.data.sft.summary import describe_examples
from megatron_lite.data.tokenizers.tokenizer import Tokenizer
from megatron_lite.training.finetuning import open_splits
from megatron_lite.training.model_source import ModelSource
from megatron_lite.utils.console import print_result, printable
from megatron_lite.utils.errors import require


def main(argv: Sequence[str]) -> None:
    settings = INSPECT_EXAMPLES.resolve(argv)
    numbers = settings.inspect.example
    source = ModelSource(settings)
    stored = source.load_plan().stored
    config = source.architecture(stored) if stored or source.names_sizes else None
    tokenizer = source.required_tokenizer(stored)
    stops = stop_ids(*source.record(stored, config), tokenizer) if config else ()
    splits = open_splits(settings, source, tokenizer, source.family(stored).model.is_encoder_decoder, stops)
    most = max(len(samples.examples) for samples in splits.values())
    require(max(numbers) < most, f"--example {max(numbers)} is beyond the {most:,} examples, which count from 0.")
    for split, samples in splits.items():
        print_result(f"{split}: {describe_examples(samples)}")
        roles = (", chosen", ", rejected") if samples.holds_pairs else ("",)
        for number in numbers:
            if number < len(samples.examples):
                for sequence, role in zip(samples.examples[number].sequences, roles, strict=True):
                    print_result("\n".join(_marked(f"{split} example {number}{role}", sequence, tokenizer)))
    for notice in (*settings.notices, *source.notices):
        print_result(f"note: {printable(notice)}")


def _marked(title: str, example: SftExample, tokenizer: Tokenizer) -> Iterator[str]:
    """Yields a line for each stretch of tokens that are all trained or all not."""
    yield f"{title}: {len(example.tokens):,} tokens, {example.loss_mask.sum():,} with loss"
    for has_loss, stretch in groupby(zip(example.loss_mask, example.tokens, strict=True), key=lambda token: token[0]):
        text = tokenizer.decode([token for _, token in stretch], keep_special=True)
        yield f"  {'trained' if has_loss else '':8} {text!r}"
    for side, count in (("source", example.source_tokens_cut), ("target", example.target_tokens_cut)):
        if count:
            yield f"  {'cut':8} {count:,} tokens of the {side}, at --max-{side}-length"
