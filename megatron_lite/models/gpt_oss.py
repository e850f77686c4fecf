"""To be written."""

from megatron_lite.models.family import Family

GPT_OSS_FAMILIES: tuple[type[Family], ...] = ()
