"""Reading Parquet, through the optional pyarrow."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any

from megatron_lite.data.readers.files import InputFile
from megatron_lite.data.readers.record import Record, list_keys
from megatron_lite.utils.errors import UserError, require
from megatron_lite.utils.machine import require_extra

_BATCH_ROWS = 256


def require_readable(file: InputFile) -> None:
    require_extra("parquet", "pyarrow", f"{file} is Parquet, which")
    require(file.size is not None, f"Parquet is read from its end, so it cannot come from {file}. Name the file.")


def read_parquet(
    file: InputFile,
    key_sets: Sequence[Sequence[str]],
    optional_keys: Sequence[str],
    flag: str,
    on_bytes_read: Callable[[int], object],
) -> Iterator[Record]:
    """Reads only the wanted columns: the first set of keys that the file has, and any optional ones."""
    import pyarrow
    import pyarrow.parquet

    origin = f"{file}, row"
    size = file.size or 0
    done = 0
    try:
        with pyarrow.parquet.ParquetFile(file.path, buffer_size=1 << 20, pre_buffer=False) as table:
            names, total = table.schema_arrow.names, max(table.metadata.num_rows, 1)
            keys = next((keys for keys in key_sets if set(keys) <= set(names)), key_sets[0])
            for key in keys:
                require(
                    key in names,
                    f"{file} has no column {key!r}. Columns found: {list_keys(names)}. Choose one with {flag}.",
                )
            columns = [name for name in names if name in (*keys, *optional_keys)] if keys else None
            for batch in table.iter_batches(_BATCH_ROWS, columns=columns, use_threads=False):
                for number, row in enumerate(batch.to_pylist(), done + 1):
                    yield Record(origin, number, {key: _without_null_fields(value) for key, value in row.items()})
                on_bytes_read(size * (done + len(batch)) // total - size * done // total)
                done += len(batch)
    except (pyarrow.ArrowException, OSError, UnicodeError) as error:
        reason = " ".join(str(error).split()).rstrip(".")
        raise UserError(f"Cannot read {file} as Parquet: {reason}. Copy it again, or see --input-format.") from None


def _without_null_fields(value: Any) -> Any:
    """Drops the null fields of structs.

    Parquet gives every struct of a column the fields of all, with null in those that it lacked.
    """
    if isinstance(value, list):
        return [_without_null_fields(item) for item in value]
    if isinstance(value, dict):
        return {key: _without_null_fields(item) for key, item in value.items() if item is not None}
    return value
