"""Training straight from files of text."""

from dataclasses import dataclass

from megatron_lite.config.fields import FieldsConfig
from megatron_lite.config.options import option
from megatron_lite.config.reading import ReadingConfig
from megatron_lite.errors import require


@dataclass(frozen=True, kw_only=True)
class TextDataConfig(FieldsConfig, ReadingConfig):
    """Text data (in place of token files)."""

    train_data: tuple[str, ...] = option((), "Files, folders or globs of records. --fields defaults to 'text'.")
    valid_data: tuple[str, ...] = option((), "The same for validation. Default: what --split cuts off.")
    data_cache_path: str | None = option(None, "Where their tokens are kept. Default: ~/.cache/megatron_lite.")

    def check(self) -> None:
        super().check()
        require("-" not in (*self.train_data, *self.valid_data), "A run cannot resume on standard input. Give files.")
