"""The rules of the FP8 flags, and what a user should know of them."""

from collections.abc import Mapping
from typing import Any

from megatron_lite.config.options import flag_name
from megatron_lite.utils.errors import require

_RECIPES = ("rowwise", "tensorwise")
_BLOCKS = "Its blocks would have to follow the cuts of tensor parallelism"
_REFUSED_RECIPES = {  # Megatron's others
    "delayed": "Its history of maxima would follow the layout",
    "blockwise": _BLOCKS,
    "mxfp8": _BLOCKS,
    "custom": "It needs Transformer Engine",
}
_LAYER_COUNTS = ("num_layers_at_start_in_bf16", "num_layers_at_end_in_bf16")
FP8_OPTIONS = ("fp8_format", "fp8_recipe", "fp8_wgrad", "first_last_layers_bf16", *_LAYER_COUNTS)


def check_fp8(
    fp8_format: str | None, recipe: str, wgrad: bool | None, precision: str | None, device: str | None
) -> None:
    require(recipe in (*_RECIPES, *_REFUSED_RECIPES), f"--fp8-recipe is {recipe}, but must be rowwise or tensorwise.")
    if fp8_format is None:
        return
    require(
        recipe in _RECIPES,
        f"--fp8-recipe {recipe} is not built. {_REFUSED_RECIPES.get(recipe)}. Use rowwise or tensorwise.",
    )
    require(
        not wgrad or recipe == "tensorwise",
        "--fp8-wgrad needs --fp8-recipe tensorwise, as a weight gradient sums over tokens, which must share a scale.",
    )
    require(
        precision != "fp16" and not (precision == "fp32" and device == "cuda"),
        f"--fp8-format needs --bf16, not {precision}, as a GPU's FP8 matmuls with row scales give bf16 results.",
    )


def fp8_notices(values: Mapping[str, Any], has_megatron_defaults: bool, is_planned: bool) -> list[str]:
    """Returns the notices on the given options."""
    if not values.get("fp8_format"):
        unused = [name for name in FP8_OPTIONS if values.get(name) is not None]
        flags = [flag_name(f"no_{name}" if values[name] is False else name) for name in unused]
        return [f"{flag} has no effect without --fp8-format." for flag in flags]
    notices = [
        f"{flag_name(name)} has no effect without --first-last-layers-bf16."
        for name in _LAYER_COUNTS
        if name in values and not values.get("first_last_layers_bf16")
    ]
    if values.get("fp8_recipe") == "tensorwise":
        notices.append(
            "The scales of --fp8-recipe tensorwise span a micro-batch's tokens, so its rounding follows the layout and "
            "the micro-batch. That of rowwise does not."
        )
    elif has_megatron_defaults and "fp8_recipe" not in values:
        notices.append("FP8 has rowwise scales here, in place of Megatron's delayed ones, which follow the layout.")
    if is_planned:
        notices.append("The planner times FP8 matmuls as bf16 ones, as their gain has not been measured on a GPU.")
    return notices
