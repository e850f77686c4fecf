"""Opens a folder of PEFT's LoRA adapters, as the whole model that they make of their base."""

import re
from collections.abc import Callable, Mapping
from dataclasses import replace
from pathlib import Path

from megatron_lite.checkpoint.adapters import MergedTensors, changed_options
from megatron_lite.checkpoint.generation_config import GENERATION_FILE
from megatron_lite.checkpoint.huggingface_reader import (
    has_weights,
    naming_file,
    open_huggingface,
    read_record,
    read_tensors,
    read_tokenizer_files,
)
from megatron_lite.checkpoint.huggingface_tensors import FileNames
from megatron_lite.checkpoint.peft_config import ADAPTER_CONFIG, ADAPTER_WEIGHTS, BASE_CONFIG, TENSOR_PREFIX, PeftConfig
from megatron_lite.checkpoint.peft_tensors import split_adapter
from megatron_lite.checkpoint.stored_model import StoredModel
from megatron_lite.checkpoint.stored_tensors import StoredTensor, StoredTensors
from megatron_lite.checkpoint.tokenizer_files import has_tokenizer, tokenizer_folders, with_settings_of
from megatron_lite.layers.lora import DOWN, UP
from megatron_lite.models.huggingface_wrappers import is_vision
from megatron_lite.models.registry import family_named
from megatron_lite.models.tensor_map import FileTensor
from megatron_lite.sharding.parameters import WEIGHT
from megatron_lite.utils.errors import UserError, require
from megatron_lite.utils.files import read_json

_ADAPTER_TENSOR = re.compile(rf"(.+)(?:{re.escape(DOWN)}|{re.escape(UP)})\.weight")
_SPARE_TENSORS = (".modules_to_save.weight", ".original_module.weight")  # copies of an embedding, which PEFT ignores


def holds_adapters(folder: Path) -> bool:
    """Returns whether the folder holds adapters, and not a merged model with their settings left beside it."""
    has_adapters = any((folder / name).exists() for name in ADAPTER_WEIGHTS)
    return (folder / ADAPTER_CONFIG).exists() and (has_adapters or not has_weights(folder))


def open_peft(
    folder: Path, base_name: str | None, open_base: Callable[[str], StoredModel], needs_weights: bool
) -> StoredModel:
    """Returns the adapted model. `base_name` takes the place of the model that the adapters name."""
    settings = read_json(folder / ADAPTER_CONFIG)
    with naming_file(folder / ADAPTER_CONFIG):
        config = PeftConfig.from_stored(settings)
        name = base_name or config.base
    if base_name is None and has_weights(folder):  # as in transformers
        base = open_huggingface(folder)
        notices = [f"{folder} holds a model and PEFT adapters, which are applied to it."]
    else:
        is_other = name and Path(name).expanduser().resolve() != folder.resolve()
        require(is_other, f"The PEFT adapters in {folder} do not name their model. Give it as --base-model.")
        base, notices = open_base(name), []
    record = replace(base.record, adapter=None)
    if (folder / BASE_CONFIG).exists():
        tied = {"tie_embeddings": record.config["tie_embeddings"]}  # the weights have decided that
        record = replace(record, config={**read_record(folder / BASE_CONFIG)[0].config, **tied})
    elif (folder / "config.json").exists():
        notices += _on_unused_config(folder / "config.json", base)
    tokenizer_files = _tokenizer_files(folder, base)
    stored = StoredModel(folder, record, base.tensors, tokenizer_files, base=base, notices=(*base.notices, *notices))
    if not (needs_weights or base.weights.tensors):
        return stored
    file = next((folder / name for name in ADAPTER_WEIGHTS if (folder / name).exists()), None)
    if file is None:
        raise UserError(f"The PEFT adapters in {folder} have no weights: neither {' nor '.join(ADAPTER_WEIGHTS)}.")
    tensors = {
        name.removeprefix(TENSOR_PREFIX).replace(".base_layer.", "."): tensor
        for name, tensor in read_tensors([file], _SPARE_TENSORS)[0].items()
    }
    text = {name: tensor for name, tensor in tensors.items() if not is_vision(name)}
    if len(text) < len(tensors):
        stored = replace(stored, notices=(*stored.notices, "The adapters of the vision tower are left out with it."))
    return _merged(stored, base, text, config)


def _tokenizer_files(folder: Path, base: StoredModel) -> dict[str, bytes]:
    """Returns the adapters' tokenizer and generation files, completed with their model's."""
    own = read_tokenizer_files(folder)
    if has_tokenizer(own):
        return {name: content for name, content in base.tokenizer_files.items() if name == GENERATION_FILE} | own
    files = {**base.tokenizer_files, **own}
    return with_settings_of(files, *tokenizer_folders(base), folder) if own.keys() - {GENERATION_FILE} else files


def _on_unused_config(path: Path, base: StoredModel) -> list[str]:
    try:
        changes = ", ".join(changed_options(base.record, read_record(path)[0]))
    except UserError:  # it often has the quantization_config of a QLoRA run
        return [f"{path} is not read, as in PEFT. The settings are those of {base.folder}."]
    return [f"{path} is not read, as in PEFT. If the adapters were trained with it, give {changes}."] if changes else []


def _merged(
    stored: StoredModel, base: StoredModel, tensors: Mapping[str, StoredTensor], config: PeftConfig
) -> StoredModel:
    """Returns the model with the adapters and the whole tensors: modules_to_save, biases and a resized embedding."""
    folder, family, options = stored.folder, family_named(stored.record.family), dict(stored.record.config)
    names = FileNames(family, options)
    whole = names.in_our_names({name: each for name, each in tensors.items() if not _ADAPTER_TENSOR.fullmatch(name)})
    modules = {match[1] for name in tensors if (match := _ADAPTER_TENSOR.fullmatch(name))}
    forms = {module: names.form(f"{module}.weight") for module in sorted(modules)}
    adapted = {part.name for form in forms.values() if form for part in form.parts[0]}
    embedding, head = family.model.embedding_name, family.model.head_name
    unknown = sorted(set(whole) - {*base.weights.tensors, head} - set(family.embedding_aliases))
    require(
        not unknown, f"The PEFT adapters in {folder} have tensors that are not supported: {', '.join(unknown[:3])}."
    )
    for alias in family.embedding_aliases:
        whole.pop(alias, None)
    require(
        not (family.embedding_aliases and embedding in whole and config.modules_to_save),
        f"modules_to_save in {folder / ADAPTER_CONFIG} is not supported with an embedding that an encoder shares.",
    )
    shapes, copies = {**base.weights.tensors, **whole}, {}
    if options["tie_embeddings"] and config.ensure_weight_tying and embedding in whole:
        whole.pop(head, None)
        shapes.pop(head, None)
    elif options["tie_embeddings"] and (head in whole or head in adapted):
        options["tie_embeddings"] = False
        shapes.setdefault(head, base.weights.tensors[embedding])
        copies[head] = embedding
    elif options["tie_embeddings"] and embedding in whole and config.modules_to_save:  # the head keeps the old one
        options["tie_embeddings"] = False
        shapes[head], copies[head] = base.weights.tensors[embedding], embedding
    options["vocab_size"] = shapes[embedding].shape[0]
    halves: dict[str, StoredTensor] = {}
    scales: dict[str, float] = {}
    with naming_file(folder / ADAPTER_CONFIG):
        for module, form in forms.items():
            require(config.adapts(module), f"target_modules and its kin leave out {module}, which has an adapter.")
            form = _fitted(module, form, config.rank(module), tensors, shapes, base.folder)
            halves |= split_adapter(module, tensors[f"{module}{DOWN}.weight"], tensors[f"{module}{UP}.weight"], form)
            scales |= {part.name.removesuffix(".weight"): config.scale(module) for part in form.parts[0]}
    own = StoredTensors(folder, whole | halves)
    merged = MergedTensors(folder, shapes, base.weights, own, scales, copies)
    return replace(stored, record=replace(stored.record, config=options), tensors={WEIGHT: own}, merged=merged)


def _fitted(
    module: str,
    form: FileTensor | None,
    rank: int,
    adapters: Mapping[str, StoredTensor],
    model: Mapping[str, StoredTensor],
    folder: Path,
) -> FileTensor:
    """Returns what an adapted module holds of the model, once the adapter is found to fit it."""
    if form is None:
        raise UserError(f"{module} has an adapter, but is no linear layer of the model in {folder}. See --base-model.")
    if form.is_plain and (name := form.parts[0][0].name) in model:  # a head may have been resized
        form = FileTensor.plain(name, model[name].shape)
    weight = form.shape[::-1] if form.is_transposed else form.shape
    require(len(weight) == 2, f"{module} has an adapter, but is no linear layer. Merge the adapters with PEFT.")
    shapes = [adapters[name].shape for half in (DOWN, UP) if (name := f"{module}{half}.weight") in adapters]
    require(
        shapes == [(rank, weight[1]), (weight[0], rank)],
        f"the adapter of {module} has the shapes {shapes}, which do not fit r {rank} and the model in {folder}. "
        "See --base-model.",
    )
    return form
