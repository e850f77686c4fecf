"""To be written."""

from megatron_lite.models.family import Family

DEEPSEEK_FAMILIES: tuple[type[Family], ...] = ()
