"""Join pairs of .bin and .idx token files into one, in the order given."""

import glob
import os
from collections.abc import Sequence

from megatron_lite.config.commands import MERGE
from megatron_lite.config.data import MASK_SUFFIX
from megatron_lite.data.indexed.dataset import IndexedDataset, find_prefix
from megatron_lite.data.indexed.merge import merge
from megatron_lite.utils.console import say
from megatron_lite.utils.errors import require


def main(argv: Sequence[str]) -> None:
    config = MERGE.resolve(argv).merge
    output = os.path.expanduser(config.output_prefix)
    # A shell's glob names each corpus by all of its files.
    duplicates = {f"{name[:-4]}.{other}" for name in config.input if name.endswith(".idx") for other in ("bin", "meta")}
    prefixes = [prefix for name in config.input if name not in duplicates for prefix in _prefixes_in(name)]
    masks = {prefix + MASK_SUFFIX for prefix in prefixes}  # they are merged along with their tokens
    prefixes = [prefix for prefix in prefixes if prefix not in masks]
    require(
        os.path.realpath(f"{output}.idx") not in [os.path.realpath(f"{prefix}.idx") for prefix in prefixes],
        f"--output-prefix {output} is also an input, perhaps from an earlier merge. Delete it, or choose another name.",
    )
    merge(prefixes, output, say)
    merged = IndexedDataset(output)
    say(
        f"Wrote {output}.bin and .idx from {len(prefixes):,} corpora: "
        f"{len(merged):,} documents, {len(merged.tokens):,} tokens."
    )


def _prefixes_in(name: str) -> list[str]:
    path = os.path.expanduser(name)
    pattern = os.path.join(glob.escape(path), "*") if os.path.isdir(path) else path
    files = [file for file in glob.glob(pattern) if file.endswith((".bin", ".idx"))]
    return sorted({file[:-4] for file in files}) or [find_prefix(name, "--input")]
