"""Settles how a fine-tuning job's examples reach its steps: whether they are packed, and where a mix goes on."""

from dataclasses import replace

from megatron_lite.config.lora import LoraConfig
from megatron_lite.config.options import UnusedFlagRule
from megatron_lite.config.settings import FinetuneSettings
from megatron_lite.data.sft.dataset import SftDataset
from megatron_lite.data.sft.mix import ExampleMix
from megatron_lite.data.sft.packing import Packing
from megatron_lite.models.decoder import Decoder
from megatron_lite.models.family import Transformer
from megatron_lite.training.load_plan import LoadPlan
from megatron_lite.utils.errors import require


def choose_packing(
    settings: FinetuneSettings, model: Transformer, lora: LoraConfig | None, notices: list[str]
) -> Packing | None:
    wanted = settings.examples.packing
    if not isinstance(model, Decoder):
        notices += settings.unused_flag_notices(UnusedFlagRule(True, ["packing"], "on T5, which computes no padding"))
        return None
    require(
        not (wanted and model.has_attention_dropout),
        "Attention dropout does not work with --packing. Give --attention-dropout 0.",
    )
    causes = {
        "attention dropout": model.has_attention_dropout,
        "LoRA dropout": lora and lora.lora_dropout,
        "--fp8-recipe tensorwise": settings.compute.fp8_follows_layout,
        "this family's own layers": any(isinstance(m, Decoder) and m.has_own_attention for m in (model, model.teacher)),
    }
    cause = next((cause for cause, applies in causes.items() if applies), None)
    if wanted is False:
        return None
    if wanted is None and cause:
        notices.append(f"Examples are padded and not packed, as with {cause} packing could change the result.")
        return None
    notices += settings.unused_flag_notices(UnusedFlagRule(True, ["attention_backend"], "on packed examples"))
    # For each token, a layer's matmuls cost about 24 x hidden^2, and causal attention 2 x hidden x length.
    return Packing(crossover_length=12 * model.config.hidden_size)


def with_resumed_mix(train: SftDataset, plan: LoadPlan, notices: list[str]) -> SftDataset:
    """Makes each source of a mix go on where the resumed run left it, whatever the weights are now."""
    stored = (plan.state or {}).get("example_mix")
    if not (train.mix and stored):
        return train
    earlier = ExampleMix.from_stored(stored)
    mix = train.mix.following(earlier, plan.train_state.consumed_samples)
    if mix is not earlier:
        notices.append(f"The mix changes after step {plan.train_state.step:,}. Each source goes on where it stood.")
    return replace(train, mix=mix)
