"""Writes docs/families.md from the registry."""

import inspect
import math
from pathlib import Path

from megatron_lite.models.family import Family
from megatron_lite.models.registry import FAMILIES, presets
from megatron_lite.sharding.parameters import declared_parameters

PAGE = Path(__file__).parent.parent / "docs" / "families.md"
_INTRODUCTION = """# Families

`python tools/write_family_reference.py` makes this page from the code. [Models](models.md) says what works with them.

`--load` opens a Hugging Face model of any `model_type` below, and `--model` names a preset. Each description says how a
family differs from Llama. A preset's count of parameters has tied weights once, and no multi-token prediction head or
vision tower.

| Family | `model_type` | Layers | Presets |
|---|---|---|---|
"""


def parameter_count(preset: str) -> int:
    family, options = presets()[preset]
    model = family.model(family.model.config_class.from_values(options), 1, 1)
    tensors = {part.tensor for _, _, sharding in declared_parameters(model.unsplit()) for part in sharding.slices}
    return sum(math.prod(tensor.shape) for tensor in tensors)


def family_reference() -> str:
    built_in = (family for family in FAMILIES.values() if type(family).__module__.startswith("megatron_lite."))
    return _INTRODUCTION + "".join(map(_row, built_in))


def _row(family: Family) -> str:
    own = [name for name, (owner, _) in presets().items() if owner is family]
    sizes = ", ".join(f"`{name}` ({_rounded(parameter_count(name))})" for name in own)
    description = " ".join(inspect.cleandoc(type(family).__doc__ or "").partition("\n\n")[0].split())
    return f"| {family.title} | `{family.name}` | {description} | {sizes} |\n"


def _rounded(count: int) -> str:
    return f"{count / 1e9:,.2f}B" if count >= 999.5e6 else f"{count / 1e6:.3g}M"


if __name__ == "__main__":
    PAGE.write_text(family_reference())
