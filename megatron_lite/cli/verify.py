"""Show that a training command's layout equals one process, on a scaled-down model and this hardware.

Give it the flags of the training command, under the same launcher. It reads no data and saves nothing.
"""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from typing import Any

from megatron_lite.cli.model_flags import ModelFlags
from megatron_lite.config.commands import COMMANDS
from megatron_lite.config.layout import LayoutConfig
from megatron_lite.config.span_corruption import SpanCorruptionConfig
from megatron_lite.data.samples import MockSamples, Samples
from megatron_lite.data.span_corruption import CorruptedSamples, sentinel_ids
from megatron_lite.distributed.groups import World
from megatron_lite.distributed.launch import launch
from megatron_lite.distributed.rank import Task
from megatron_lite.errors import require
from megatron_lite.models.blocks import Model
from megatron_lite.models.llama import Llama
from megatron_lite.models.t5 import T5
from megatron_lite.pipeline.partition import partition_blocks
from megatron_lite.training.settings import TrainingSettings
from megatron_lite.training.verification import compare_with_one_process

_TOLERANCES = {"fp32": 1e-4, "bf16": 1e-1, "fp16": 2e-2}


def main(argv: Sequence[str]) -> None:
    launch(partial(_prepare, argv), [__name__])


def _prepare(argv: Sequence[str], world_size: int | None) -> Task:
    given = COMMANDS["verify"].parse(argv)
    settings = TrainingSettings.from_flags(given, world_size)
    full_size = ModelFlags(given).named_model()
    full_size.check_layout(settings.layout)
    model = _scaled_down(full_size, settings.layout)
    return verification_task(model, mock_samples(model, settings.run.seed), settings)


def verification_task(model: Model, samples: Samples, settings: TrainingSettings) -> Task:
    layout, run, compute = settings.layout, settings.run, settings.compute
    require(not settings.cluster.dry_run, "verify compares real numbers, so it has no --dry-run. Try --device cpu.")
    model.check_layout(layout)
    partition_blocks(model.blocks(), layout)
    batch = min(run.samples_per_step(layout.replicas), run.micro_batch_size * layout.replicas * (2 * layout.pp + 1))
    facts = settings.facts() | {"the model": model.describe()}
    check = partial(_verify, model, samples, settings, batch)
    return Task(check, layout.world_size, str(compute.device), compute.timeout(layout), facts, compute.share_gpus)


def mock_samples(model: Llama | T5, seed: int) -> Samples:
    vocabulary = model.config.vocab_size
    if isinstance(model, Llama):
        return MockSamples(model.seq_length, vocabulary, seed)
    counts = SpanCorruptionConfig().counts(model.seq_length)
    windows, sentinels = MockSamples(counts.window, vocabulary, seed), sentinel_ids(None, vocabulary, counts.spans)
    return CorruptedSamples(windows, counts, sentinels, model.config.eos_id, seed)


def _scaled_down(model: Llama | T5, layout: LayoutConfig) -> Llama | T5:
    """Keeps the heads, the options, and every size's remainder over TP."""
    config = model.config
    length, vocabulary = (
        _shrunk(model.seq_length, 32, 2 * layout.tp * layout.cp),
        _shrunk(config.vocab_size, 256, layout.tp),
    )

    def layers(count: int) -> int:
        return count if layout.pipeline_layers else min(count, layout.stages + 1)

    sizes: dict[str, Any] = {
        "num_layers": layers(config.num_layers),
        "hidden_size": min(config.hidden_size, 64),
        "head_size": min(config.head_size, 16),
        "ffn_hidden_size": _shrunk(config.ffn_hidden_size, 96, layout.tp),
        "vocab_size": vocabulary,
        "attention_dropout": 0.0,  # its masks follow the layout
    }
    if isinstance(model, Llama):
        # It keeps the kinds of attention that the real job runs.
        window = min(model.config.sliding_window or 0, 9, max(1, length - 1)) if model.is_windowed else None
        full = (0,) if window and model.config.full_attention_layers else ()
        llama = replace(model.config, sliding_window=window, full_attention_layers=full, init_method_std=0.1, **sizes)
        return Llama(llama, length)
    t5 = replace(
        model.config,
        decoder_num_layers=layers(model.config.decoder_num_layers),
        activation="gelu",  # ReLU's gradient jumps where rounding changes a sign
        eos_id=1,
        decoder_start_id=0,
        **sizes,
    )
    counts = SpanCorruptionConfig().counts(length)
    return T5(t5, counts.source_length, counts.target_length)


def _shrunk(size: int, about: int, ranks: int) -> int:
    return min(size, -(-about // ranks) * ranks + size % ranks)


def _verify(model: Model, samples: Samples, settings: TrainingSettings, batch: int, world: World) -> None:
    say = partial(print, flush=True) if world.rank == 0 else lambda text: None
    layout = settings.layout
    say(f"{layout.describe()}, ZeRO {layout.zero_stage}, {layout.schedule}, on {world.device.type}")
    say(f"{model.describe()}; {batch} samples a step. Relative errors against one process in fp32:")
    on_cpu = isinstance(model, Llama | T5)  # a user's own layers may need a GPU
    # fp32 shows a real fault, which half precision's rounding could hide.
    for precision in dict.fromkeys(("fp32", str(settings.compute.precision))):
        variant = replace(settings, compute=replace(settings.compute, precision=precision))
        differences = compare_with_one_process(model, samples, variant, batch, world, on_cpu)
        for step, each in enumerate(differences, start=1):
            errors = f"loss {each.loss:.1e}, gradient norm {each.grad_norm:.1e}, worst gradient {each.gradient:.1e}"
            say(f"{precision} step {step}: {errors} ({each.worst_tensor})")
        largest, allowed = max(each.largest for each in differences), _TOLERANCES[precision]
        require(
            largest <= allowed, f"In {precision} this layout is off by {largest:.1e}, and {allowed:.0e} is allowed."
        )
    say("This layout equals one process, up to rounding.")
