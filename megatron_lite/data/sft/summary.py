"""What a run tells its user about fine-tuning examples."""

from megatron_lite.data.sft.dataset import SftDataset


def describe_examples(samples: SftDataset) -> str:
    """Returns a line that counts the examples, their tokens and their cuts."""
    sources = sum(each.source_tokens_cut > 0 for each in samples.sequences())
    targets = sum(each.target_tokens_cut > 0 for each in samples.sequences())
    tokens = sum(each.length for each in samples.sequences())
    trained = sum(int(each.loss_mask.sum()) for each in samples.sequences())
    return (
        f"{len(samples.examples):,} {'pairs' if samples.holds_pairs else 'examples'}, {tokens:,} tokens, "
        f"{trained:,} with loss; {sources:,} sources and {targets:,} targets were cut"
    )


def describe_mix(samples: SftDataset) -> list[str]:
    """Returns a line for each source that has a weight."""
    weights = samples.mix.weights if samples.mix else ()
    shares = [weight / sum(weights) for weight in weights]
    return [
        f"{name}: {len(numbers):,} of them, {share:.1%} of the run, "
        f"read {share * samples.per_epoch / len(numbers):,.2f} times in an epoch"
        for share, (name, numbers) in zip(shares, samples.sources.items(), strict=False)
    ]


def cut_notices(samples: SftDataset, split: str) -> list[str]:
    """Returns notices of how many tokens each length limit cuts, and which limit would keep them all."""
    sequences = list(samples.sequences())
    sides = {
        "source": [(len(each.source), each.source_tokens_cut) for each in sequences if each.source_tokens_cut],
        "target": [(len(each.target), each.target_tokens_cut) for each in sequences if each.target_tokens_cut],
    }
    notices = []
    for side, cuts in sides.items():
        if cuts:
            total, longest = sum(lost for _, lost in cuts), max(kept + lost for kept, lost in cuts)
            notices.append(
                f"{len(cuts):,} of the {len(sequences):,} {split} {side}s are cut, and lose {total:,} tokens. "
                f"--max-{side}-length {longest} would keep all."
            )
    return notices
