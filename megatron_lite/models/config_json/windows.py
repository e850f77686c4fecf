"""Which layers a config.json gives a sliding window."""

from collections.abc import Mapping
from typing import Any

from megatron_lite.config.decoder import DecoderConfig
from megatron_lite.utils.errors import require

SLIDING, FULL = "sliding_attention", "full_attention"


def read_windows(stored: Mapping[str, Any], window: int | None, full_layers: int = 0) -> dict[str, Any]:
    """Returns the options for that window. Without layer_types, the first `full_layers` layers have none."""
    layers = range(stored["num_hidden_layers"])
    full = tuple(layers[:full_layers])
    if types := stored.get("layer_types"):
        require(
            isinstance(types, list) and len(types) == len(layers),
            f"layer_types must list one kind for each of the {len(layers)} layers.",
        )
        others = sorted(set(types) - {SLIDING, FULL})
        require(not others, f"layer_types has {', '.join(others)}. Only {FULL} and {SLIDING} are supported.")
        require(window or SLIDING not in types, f"layer_types has {SLIDING}, but no sliding_window is in use.")
        full = tuple(layer for layer in layers if types[layer] == FULL)
    return {"sliding_window": window, "full_attention_layers": full} if window else {}


def read_periodic_windows(stored: Mapping[str, Any], period: int) -> dict[str, Any]:
    """Returns the options for the window. Without layer_types, the last layer of each period has none."""
    options = read_windows(stored, stored["sliding_window"])
    if options and not stored.get("layer_types"):
        options["full_attention_layers"] = every_nth(period, stored["num_hidden_layers"])
    return options


def every_nth(period: int, layers: int) -> tuple[int, ...]:
    """Returns the last layer of each period, counted from 0."""
    return tuple(range(period - 1, layers, period))


def layer_types(config: DecoderConfig) -> list[str]:
    return [SLIDING if config.window(layer) else FULL for layer in range(config.num_layers)]
