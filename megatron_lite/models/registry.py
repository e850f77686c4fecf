"""The families that --model, checkpoints and Hugging Face folders can name."""

from collections.abc import Mapping
from typing import Any, TypeVar

from megatron_lite.config.architecture import Architecture
from megatron_lite.config.experts import BALANCING_OPTIONS
from megatron_lite.models.deepseek import DEEPSEEK_FAMILIES
from megatron_lite.models.family import Family
from megatron_lite.models.gemma import Gemma2, Gemma3
from megatron_lite.models.glm import GLM_FAMILIES
from megatron_lite.models.gpt2 import Gpt2
from megatron_lite.models.gpt_neox import GptNeoX
from megatron_lite.models.gpt_oss import GPT_OSS_FAMILIES
from megatron_lite.models.granite import Granite
from megatron_lite.models.llama import Llama
from megatron_lite.models.mistral import Ministral, Mistral
from megatron_lite.models.mixtral import Mixtral
from megatron_lite.models.olmo import Olmo2, Olmo3
from megatron_lite.models.olmoe import Olmoe
from megatron_lite.models.phi import Phi3
from megatron_lite.models.qwen import Qwen2, Qwen3
from megatron_lite.models.qwen_moe import Qwen2Moe, Qwen3Moe
from megatron_lite.models.qwen_next import QWEN_NEXT_FAMILIES
from megatron_lite.models.smollm import SmolLM3
from megatron_lite.models.t5.family import MT5Family, T5Family
from megatron_lite.utils.errors import UserError, require

FAMILIES: dict[str, Family] = {}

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
    alike = [each for each in FAMILIES.values() if each.model is family.model]
    for candidate in sorted(alike, key=lambda each: each.name != (preferred or family.name)):
        if stored := candidate.write_config(config):
            return candidate, stored
    routing = (name for name in config.options() if name.startswith("moe_router_") and name not in BALANCING_OPTIONS)
    names = dict.fromkeys((*config.shape_options, "sliding_window", "qkv_clip", *routing))
    used = [name for name in names if getattr(config, name, None) not in (None, getattr(type(config), name, None))]
    switches = ", ".join(name for name in used if hasattr(type(config), name)) or f"the layers of {family.name}"
    raise UserError(
        f"No Hugging Face architecture combines {switches} in this way, so this model cannot be exported. "
        f"Those tried: {', '.join(each.name for each in alike)}."
    )


def _own_presets(family: type[Family]) -> Mapping[str, Mapping[str, Any]]:
    return vars(family).get("presets", {})


# An export takes the first that fits, unless the model came from another's files.
_BUILT_IN: tuple[type[Family], ...] = (
    *(Llama, Mistral, Ministral, Qwen2, Qwen3, Gemma2, Gemma3, Olmo2, Olmo3, Phi3, SmolLM3, Granite, Gpt2, GptNeoX),
    *(Mixtral, Qwen2Moe, Qwen3Moe, Olmoe),
    *DEEPSEEK_FAMILIES,
    *GLM_FAMILIES,
    *GPT_OSS_FAMILIES,
    *QWEN_NEXT_FAMILIES,
    *(T5Family, MT5Family),
)
for _family in _BUILT_IN:
    register_family(_family)
