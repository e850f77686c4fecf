"""Parquet, through the optional pyarrow."""

from collections.abc import Callable, Iterator, Sequence

from megatron_lite.data.readers.files import InputFile
from megatron_lite.data.readers.record import Record, list_keys
from megatron_lite.errors import UserError, require
from megatron_lite.machine import require_extra

_BATCH_ROWS = 256


def require_readable(file: InputFile) -> None:
    require_extra("parquet", "pyarrow", f"{file} is Parquet, which")
    require(file.size is not None, f"Parquet is read from its end, so it cannot come from {file}. Name the file.")


def read_parquet(
    file: InputFile, keys: Sequence[str], flag: str, on_bytes_read: Callable[[int], object]
) -> Iterator[Record]:
    """Reads only the wanted columns."""
    import pyarrow
    import pyarrow.parquet

    origin, done, size = f"{file}, row", 0, file.size or 0
    try:
        with pyarrow.parquet.ParquetFile(file.path, buffer_size=1 << 20, pre_buffer=False) as table:
            names, total = table.schema_arrow.names, max(table.metadata.num_rows, 1)
            for key in keys:
                require(
                    key in names,
                    f"{file} has no column {key!r}. Columns found: {list_keys(names)}. Choose one with {flag}.",
                )
            for batch in table.iter_batches(_BATCH_ROWS, columns=list(keys) or None, use_threads=False):
                yield from (Record(origin, number, row) for number, row in enumerate(batch.to_pylist(), done + 1))
                on_bytes_read(size * (done + len(batch)) // total - size * done // total)
                done += len(batch)
    except (pyarrow.ArrowException, OSError, UnicodeError) as error:
        reason = " ".join(str(error).split()).rstrip(".")
        raise UserError(f"Cannot read {file} as Parquet: {reason}. Copy it again, or see --input-format.") from None
