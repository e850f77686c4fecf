"""Which weights of a model are not trained."""

from collections.abc import Collection, Iterable, Sequence
from dataclasses import replace
from fnmatch import fnmatchcase

from torch import nn

from megatron_lite.sharding.parameters import FROZEN, WEIGHT, declared_buffers, declared_parameters, logical_tensors
from megatron_lite.utils.errors import require


def matching_names(names: Collection[str], patterns: Iterable[str], option: str, kind: str = "tensor") -> set[str]:
    """Returns the names that match any of an option's patterns, each of which must match one."""
    found: set[str] = set()
    for pattern in patterns:
        matches = [name for name in names if fnmatchcase(name, pattern)]
        example = f" Their names are like {list(names)[len(names) // 2]}." if names else ""
        require(matches, f"{option} has {pattern!r}, which matches no {kind}.{example}")
        found.update(matches)
    return found


def frozen_tensors(root: nn.Module, patterns: Sequence[str] = ()) -> frozenset[str]:
    """Names the tensors of an unsplit model that match a pattern, or whose parameter does not require a gradient."""
    frozen = matching_names(logical_tensors(root), patterns, "--freeze")
    for module, attribute, sharding in declared_parameters(root):
        parameter = getattr(module, attribute)
        require(
            not (parameter._backward_hooks or parameter._post_accumulate_grad_hooks),
            f"{sharding.name} has a gradient hook, which would never run: its gradient goes straight into a shared "
            "buffer. Change gradients in an Optimizer, or hook an activation.",
        )
        if not parameter.requires_grad:
            frozen.update(part.tensor.name for part in sharding.slices)
    for _, _, sharding in declared_parameters(root):
        fused = [part.tensor.name for part in sharding.slices]
        require(
            frozen.isdisjoint(fused) or frozen.issuperset(fused),
            f"{', '.join(fused)} are fused into one parameter. Freeze all of them or none.",
        )
    return frozenset(frozen)


def freeze(block: nn.Module, names: Collection[str] | None = None) -> None:
    """Marks the parameters that hold those tensors as frozen, or all. Call it before they have memory."""
    for module, attribute, sharding in declared_parameters(block):
        if names is None or sharding.name in names:
            module.shardings[attribute] = replace(sharding, is_frozen=True)
    for module, attribute, buffer in declared_buffers(block):
        if buffer.state_name == WEIGHT and (names is None or buffer.tensor.name in names):
            module.saved_buffers[attribute] = replace(buffer, state_name=FROZEN)
