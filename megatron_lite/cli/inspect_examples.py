"""Show fine-tuning examples as the model sees them, with the trained tokens marked."""

from collections.abc import Iterator, Sequence
from itertools import groupby

from megatron_lite.checkpoint.companions import stop_ids
from megatron_lite.cli.finetune import open_splits
from megatron_lite.cli.model_flags import ModelFlags
from megatron_lite.config.commands import COMMANDS
from megatron_lite.config.tools import InspectExamplesConfig
from megatron_lite.console import printable, say
from megatron_lite.data.pairs import Pair
from megatron_lite.data.tokenizer import Tokenizer
from megatron_lite.errors import require


def main(argv: Sequence[str]) -> None:
    given = COMMANDS["inspect-examples"].parse(argv)
    numbers = InspectExamplesConfig.from_flags(given).example
    flags = ModelFlags(given | {"dry_run": True})  # which needs no weights
    stored = flags.start().stored
    config, tokenizer = (
        flags.architecture(stored) if stored or flags.names_sizes else None,
        flags.required_tokenizer(stored),
    )
    stops = stop_ids(*flags.record(stored, config), tokenizer) if config else ()
    splits = open_splits(given, flags, tokenizer, config is not None and config.family == "t5", stops)
    most = max(len(samples.pairs) for samples in splits.values())
    require(max(numbers) < most, f"--example {max(numbers)} is beyond the {most:,} examples, which count from 0.")
    for split, samples in splits.items():
        say(f"{split}: {samples.describe()}")
        for number in numbers:
            if number < len(samples.pairs):
                say("\n".join(_marked(f"{split} example {number}", samples.pairs[number], tokenizer)))
    for notice in flags.notices:
        say(f"note: {printable(notice)}")


def _marked(title: str, pair: Pair, tokenizer: Tokenizer) -> Iterator[str]:
    """One line for each stretch of tokens that are all trained or all not."""
    yield f"{title}: {len(pair.tokens):,} tokens, {pair.loss_mask.sum():,} with loss"
    for has_loss, stretch in groupby(zip(pair.loss_mask, pair.tokens, strict=True), key=lambda token: token[0]):
        text = tokenizer.decode([token for _, token in stretch], keep_special=True)
        yield f"  {'trained' if has_loss else '':8} {text!r}"
    for side, count in (("source", pair.source_tokens_cut), ("target", pair.target_tokens_cut)):
        if count:
            yield f"  {'cut':8} {count:,} tokens of the {side}, at --max-{side}-length"
