"""To be written."""

from megatron_lite.models.family import Family

QWEN_NEXT_FAMILIES: tuple[type[Family], ...] = ()
