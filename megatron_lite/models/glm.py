"""To be written."""

from megatron_lite.models.family import Family

GLM_FAMILIES: tuple[type[Family], ...] = ()
