"""Which layers a config.json gives a sliding window."""

from collections.abc import Mapping
from typing import Any

from megatron_lite.config.decoder import DecoderConfig
from megatron_lite.utils.errors import require

_SLIDING, _FULL = "sliding_attention", "full_attention"


def read_windows(stored: Mapping[str, Any], window: int | None, full_layers: int = 0) -> dict[str, Any]:
    """Returns the options for that window. Without layer_types, the first `full_layers` layers have none."""
    layers = range(stored["num_hidden_layers"])
    full = tuple(layers[:full_layers])
    if types := stored.get("layer_types"):
        require(
            isinstance(types, list) and len(types) == len(layers),
            f"layer_types must list one kind for each of the {len(layers)} layers.",
        )
        others = sorted(set(types) - {_SLIDING, _FULL})
        require(not others, f"layer_types has {', '.join(others)}. Only {_FULL} and {_SLIDING} are supported.")
        require(window or _SLIDING not in types, f"layer_types has {_SLIDING}, but no sliding_window is in use.")
        full = tuple(layer for layer in layers if types[layer] == _FULL)
    return {"sliding_window": window, "full_attention_layers": full} if window else {}


def layer_types(config: DecoderConfig) -> list[str]:
    return [_SLIDING if config.window(layer) else _FULL for layer in range(config.num_layers)]
