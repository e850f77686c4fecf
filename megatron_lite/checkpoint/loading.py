"""Finds and opens whatever --load or --save points at."""

import re
from functools import partial
from pathlib import Path

from megatron_lite.checkpoint.adapters import on_base
from megatron_lite.checkpoint.files import DamagedCheckpoint
from megatron_lite.checkpoint.huggingface_reader import download, open_huggingface
from megatron_lite.checkpoint.megatron.reader import GivenArchitecture, find_megatron_step, open_megatron
from megatron_lite.checkpoint.native import INDEX, find_damage, holds_native, open_native
from megatron_lite.checkpoint.peft_reader import holds_adapters, open_peft
from megatron_lite.checkpoint.run_folder import advice_on_damage, saved_steps, step_folder
from megatron_lite.checkpoint.stored_model import StoredModel
from megatron_lite.distributed.mesh import Group
from megatron_lite.utils.errors import UserError, require

_LISTED_STEPS = 20


def open_model(
    name: str,
    flag: str = "--load",
    architecture: GivenArchitecture | None = None,
    base: str | None = None,
    needs_weights: bool = True,
) -> StoredModel:
    """Opens a run's folder (its newest step), one checkpoint, a Hugging Face or PEFT folder, or a hub name.

    Megatron's checkpoints open too, and `architecture` supplies what they do not record. `base` is where the model of
    LoRA adapters is, if it has moved. Unless it `needs_weights`, a Hugging Face model's are not downloaded.
    """
    folder = Path(name).expanduser()
    if name and not folder.exists():
        _refuse_missing_step(folder, f"{flag} {name}")
    if not (name and folder.is_dir()):
        folder = download(name, flag, needs_weights)
    if holds_adapters(folder):
        return open_peft(folder, base, partial(_open_base, folder, needs_weights=needs_weights), needs_weights)
    if steps := saved_steps(folder):
        return _open_checkpoint(step_folder(folder, steps[-1]), base)
    if holds_native(folder):
        return _open_checkpoint(folder, base)
    has_config = (folder / "config.json").exists()
    is_huggingface = has_config and (any(folder.glob("*.safetensors")) or any(folder.glob("pytorch_model*.bin")))
    if not is_huggingface and (step := find_megatron_step(folder)):
        return open_megatron(step, architecture or GivenArchitecture())
    require(
        has_config,
        f"{flag} {name} holds no model: it has no step-N folder, no {INDEX} and no Hugging Face config.json, nor a "
        "checkpoint of Megatron.",
    )
    return open_huggingface(folder, needs_weights)


def require_intact(stored: StoredModel, group: Group) -> None:
    """Fails on every rank if a file does not match its checksum. Each rank of the group reads some of the files."""
    if faults := group.first_value(find_damage(stored, group.rank, group.size) or None):
        advice = str(group.first_value(advice_on_damage(stored.folder) if group.rank == 0 else None))
        raise UserError(" ".join([*faults[:5], advice]))
    if stored.base:
        require_intact(stored.base, group)


def _refuse_missing_step(folder: Path, given: str) -> None:
    """Fails with a list of the run's steps, if a folder that does not exist seems to be meant as one of them."""
    steps = saved_steps(folder.parent)
    if steps and re.search(r"\d$", folder.name):
        listed = ", ".join(step_folder(folder.parent, step).name for step in steps[-_LISTED_STEPS:])
        earlier = f", and {len(steps) - _LISTED_STEPS} earlier ones" if len(steps) > _LISTED_STEPS else ""
        raise UserError(f"{given} does not exist. The run in {folder.parent} has {listed}{earlier}.")


def _open_checkpoint(folder: Path, base: str | None) -> StoredModel:
    try:
        stored = open_native(folder)
    except DamagedCheckpoint as error:
        raise UserError(f"{error} {advice_on_damage(folder)}") from None
    if stored.record.adapter is None:
        return stored
    name = base or stored.record.adapter["base"]
    return on_base(stored, _open_base(folder, name, architecture=GivenArchitecture(stored.record.config)))


def _open_base(
    adapters: Path, name: str, needs_weights: bool = True, architecture: GivenArchitecture | None = None
) -> StoredModel:
    try:
        return open_model(name, "--base-model", architecture, needs_weights=needs_weights)
    except UserError as error:
        raise UserError(f"{adapters} holds LoRA adapters, whose model cannot be opened. {error}") from None
