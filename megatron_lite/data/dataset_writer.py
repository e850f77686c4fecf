"""Writing a pair of token files so that it appears whole or not at all."""

import os
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from megatron_lite.data._native import DatasetBuilder
from megatron_lite.errors import UserError


@contextmanager
def write_dataset(prefix: str | Path, vocab_size: int) -> Iterator[DatasetBuilder]:
    """Builds `prefix`.bin and .idx in a hidden folder beside them. Only a block that succeeds replaces older ones."""
    bin_path, idx_path = Path(f"{prefix}.bin"), Path(f"{prefix}.idx")
    try:
        bin_path.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(prefix=".partial-", dir=bin_path.parent) as scratch:
            new_bin, new_idx = Path(scratch, bin_path.name), Path(scratch, idx_path.name)
            with new_bin.open("wb") as bin_file, new_idx.open("wb") as idx_file:
                builder = DatasetBuilder(bin_file.fileno(), idx_file.fileno(), vocab_size)
                yield builder
                builder.finish()
                os.fsync(bin_file)
                os.fsync(idx_file)
            # Two renames are not one step. In this order no index ever stands beside another run's tokens.
            idx_path.unlink(missing_ok=True)
            new_bin.replace(bin_path)
            new_idx.replace(idx_path)
    except OSError as error:
        raise UserError(
            f"Cannot write {bin_path} and its index: {error}. Choose a folder that is writable and has room."
        ) from None
