"""The families that --model, checkpoints and Hugging Face folders can name."""

from collections.abc import Mapping
from dataclasses import MISSING, fields, replace
from typing import Any, TypeVar

from megatron_lite.config.architecture import Architecture
from megatron_lite.config.decoder import DecoderConfig
from megatron_lite.config.experts import BALANCING_OPTIONS
from megatron_lite.config.options import flag_name
from megatron_lite.models.deepseek import DeepseekV2, DeepseekV3
from megatron_lite.models.family import Family
from megatron_lite.models.gemma import Gemma2, Gemma3
from megatron_lite.models.glm import Glm4Moe
from megatron_lite.models.gpt2 import Gpt2
from megatron_lite.models.gpt_neox import GptNeoX
from megatron_lite.models.gpt_oss import GptOss
from megatron_lite.models.granite import Granite
from megatron_lite.models.llama import Llama
from megatron_lite.models.mistral import Ministral, Mistral
from megatron_lite.models.mixtral import Mixtral
from megatron_lite.models.olmo import Olmo2, Olmo3
from megatron_lite.models.olmoe import Olmoe
from megatron_lite.models.phi import Phi3
from megatron_lite.models.qwen import Qwen2, Qwen3
from megatron_lite.models.qwen_moe import Qwen2Moe, Qwen3Moe
from megatron_lite.models.qwen_next import Qwen3Next, Qwen35, Qwen35Moe
from megatron_lite.models.smollm import SmolLM3
from megatron_lite.models.t5.family import MT5Family, T5Family
from megatron_lite.utils.errors import UserError, require

FAMILIES: dict[str, Family] = {}

# Options whose value never decides whether a model has a Hugging Face form.
_ANY = (
    *BALANCING_OPTIONS,
    *("max_position_embeddings", "rope_theta", "norm_epsilon", "tie_embeddings", "init_method_std"),
    *("embedding_dropout", "hidden_dropout", "attention_dropout"),
)

FamilyClass = TypeVar("FamilyClass", bound=type[Family])


def register_family(family: FamilyClass) -> FamilyClass:
    """Makes a subclass of `Family` known to every command that this program runs. It can serve as a decorator."""
    taken = type(FAMILIES.get(family.name, family()))
    require(taken.__qualname__ == family.__qualname__, f"The family {family.name} exists already. Choose another name.")
    for name, (owner, _) in presets().items():
        is_taken = name in _own_presets(family) and owner.name != family.name
        require(not is_taken, f"The preset {name} belongs to the family {owner.name}. Choose another name.")
    FAMILIES[family.name] = family()
    return family


def family_named(name: str) -> Family:
    require(
        name in FAMILIES,
        f"The model is of the kind '{name}'. Only the program that defines it, or registers that family, can open it.",
    )
    return FAMILIES[name]


def presets() -> dict[str, tuple[Family, Mapping[str, Any]]]:
    """Returns each preset's family and options."""
    return {name: (each, options) for each in FAMILIES.values() for name, options in _own_presets(type(each)).items()}


def preset_named(name: str) -> tuple[Family, Mapping[str, Any]]:
    require(name in presets(), f"--model is {name}, but must be one of {', '.join(presets())}.")
    return presets()[name]


def default_family(is_encoder_decoder: bool) -> Family:
    """Returns the family of a model that flags alone describe. Its first preset is the tiny one."""
    return next(family for family in FAMILIES.values() if family.model.is_encoder_decoder == is_encoder_decoder)


def huggingface_form(family: Family, config: Architecture, preferred: str | None) -> tuple[Family, dict[str, Any]]:
    """Returns the first family of the same layers whose config.json reads back as this model, and that config.json."""
    for candidate in sorted(_alike(family), key=lambda each: each.name != (preferred or family.name)):
        if stored := candidate.write_config(config):
            return candidate, stored
    usual = {field.name: field.default for field in fields(config) if field.default is not MISSING}
    flags = [flag_name(name) for name, value in usual.items() if getattr(config, name) != value and name not in _ANY]
    raise UserError(
        f"No Hugging Face architecture combines {', '.join(flags) or f'the layers of {family.name}'} in this way, so "
        "this model cannot be exported."
    )


def needs_plain_norms(family: Family, config: Architecture) -> bool:
    """Returns whether a model whose norms multiply by 1 + w has a Hugging Face form only with that sum as weights."""
    if not (isinstance(config, DecoderConfig) and config.norm_zero_centered):
        return False
    plain = replace(config, norm_zero_centered=False)
    as_it_is, with_sums = (any(each.write_config(form) for each in _alike(family)) for form in (config, plain))
    return with_sums and not as_it_is


def _alike(family: Family) -> list[Family]:
    return [each for each in FAMILIES.values() if each.model is family.model]


def _own_presets(family: type[Family]) -> Mapping[str, Mapping[str, Any]]:
    return vars(family).get("presets", {})


# An export takes the first that fits, unless the model came from another's files.
_BUILT_IN: tuple[type[Family], ...] = (
    *(Llama, Mistral, Ministral, Qwen2, Qwen3, Gemma2, Gemma3, Olmo2, Olmo3, Phi3, SmolLM3, Granite, Gpt2, GptNeoX),
    *(Mixtral, Qwen2Moe, Qwen3Moe, Olmoe, DeepseekV2, DeepseekV3, Glm4Moe, GptOss, Qwen35, Qwen35Moe, Qwen3Next),
    *(T5Family, MT5Family),
)
for _family in _BUILT_IN:
    register_family(_family)
