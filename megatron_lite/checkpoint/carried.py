"""Heads for multi-token prediction (MTP), which are not trained.

They stay in the Hugging Face folder that a model came from. Checkpoints name it, and an export copies them from there.
"""

import os
import re
from collections.abc import Collection, Mapping
from pathlib import Path
from typing import Any

from megatron_lite.checkpoint.stored_model import ModelRecord, StoredModel
from megatron_lite.checkpoint.stored_tensors import StoredTensors
from megatron_lite.models.config_json.keys import MTP_COUNTS, MTP_SETTINGS
from megatron_lite.models.registry import family_named
from megatron_lite.models.tensor_map import TensorMap, matches
from megatron_lite.utils.errors import require

ADVICE = "Give the model that they came from as --mtp-source, or leave them out with --drop-mtp."
_HUB_SNAPSHOT = re.compile(r".*/models--([^/]+)/snapshots/([0-9a-f]{40})")


def carried_record(tensors: StoredTensors, stored: Mapping[str, Any]) -> dict[str, Any]:
    """Returns what a checkpoint says of these tensors. `stored` is the config.json that they came with."""
    held = _layer_count(tensors.tensors)
    for key in (key for key in MTP_COUNTS if stored.get(key) is not None):
        require(
            isinstance(stored[key], int) and held <= stored[key],
            f"{key} is {stored[key]!r}, but the weight files have {held} layers beyond num_hidden_layers.",
        )
    return {
        "source": source_name(str(tensors.folder)),
        "fingerprint": _fingerprint(tensors),
        "settings": {key: stored[key] for key in MTP_SETTINGS if key in stored},
    }


def source_name(name: str) -> str:
    """Returns how a folder or a hub model can be found again. The hub's cache may be emptied, or on one machine."""
    folder = os.path.abspath(Path(name).expanduser())
    if snapshot := _HUB_SNAPSHOT.fullmatch(folder):
        return f"{snapshot[1].replace('--', '/')}@{snapshot[2]}"
    return folder if os.path.isdir(folder) else name


def carried_notices(record: ModelRecord) -> tuple[str, ...]:
    if record.carried is None:
        return ()
    source = record.carried["source"]
    if os.path.isabs(source) and not os.path.isdir(source):
        return (f"The heads for multi-token prediction were in {source}, which is gone. Only an export needs them.",)
    return (
        "The heads for multi-token prediction are not trained, so training makes them stale. Checkpoints do not hold "
        f"them: keep {source}, from which an export copies them.",
    )


def checked_tensors(record: ModelRecord, model_type: str, source: StoredModel) -> StoredTensors:
    """Returns the carried tensors of `source`, if they are the recorded ones and fit an export of that type."""
    assert record.carried
    require(
        source.carried and _fingerprint(source.carried) == record.carried["fingerprint"],
        f"{source.folder} does not hold the heads for multi-token prediction that the model came with. {ADVICE}",
    )
    assert source.carried
    before, now = (family_named(each.family).stored_config(each.config) for each in (source.record, record))
    changed = [name for name in now.shape_options if getattr(before, name) != getattr(now, name)]
    changed += [] if model_type == source.record.family else ["model_type"]
    require(
        not changed,
        f"The heads for multi-token prediction in {source.folder} do not fit the model, whose {', '.join(changed)} "
        "changed. Leave them out with --drop-mtp.",
    )
    return source.carried


def carried_settings(record: ModelRecord, tensor_map: TensorMap, names: Collection[str]) -> dict[str, Any]:
    """Returns the keys of config.json that describe the carried tensors of those names. A missing count means 1."""
    if not tensor_map.carried:
        return {}
    is_trailing_layer = matches(tensor_map.carried, f"model.layers.{record.config['num_layers']}.eh_proj.weight")
    count = {"num_nextn_predict_layers" if is_trailing_layer else "mtp_num_hidden_layers": _layer_count(names)}
    return count | (dict(record.carried["settings"]) if names and record.carried else {})


def _layer_count(names: Collection[str]) -> int:
    return len({match[1] for name in names if (match := re.search(r"\blayers\.(\d+)\.", name))})


def _fingerprint(tensors: StoredTensors) -> str:
    return f"{len(tensors.tensors)}-{tensors.fingerprint()}"
