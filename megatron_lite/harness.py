"""The model class for lm-evaluation-harness. Importing this registers it there as `megatron_lite`."""

from megatron_lite.utils.machine import require_extra

require_extra("lm-eval", "lm_eval", "megatron_lite.harness")

from megatron_lite.api.harness import MegatronLiteLM  # noqa: E402

__all__ = ["MegatronLiteLM"]
