"""How the work is divided among ranks, and how each rank computes."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from datetime import timedelta
from typing import Any, Self

from megatron_lite.config.fp8 import check_fp8
from megatron_lite.config.options import OptionGroup, UnusedFlagRule, option
from megatron_lite.utils.errors import require

SCHEDULES = ("1f1b", "interleaved", "zero-bubble", "zbv")


@dataclass(frozen=True, kw_only=True)
class LayoutConfig(OptionGroup):
    """Layout (changes speed and memory, never the result)."""

    tp: int = option(
        1,
        "The size of tensor parallelism: the ranks that split each layer.",
        aliases=("tensor_model_parallel_size",),
        at_least=1,
    )
    pp: int = option(
        1,
        "The size of pipeline parallelism: the ranks that split the list of layers.",
        aliases=("pipeline_model_parallel_size",),
        at_least=1,
    )
    cp: int = option(
        1,
        "The size of context parallelism: the ranks that split each sequence.",
        aliases=("context_parallel_size",),
        at_least=1,
    )
    dp: int | None = option(
        None,
        "The size of data parallelism: the ranks that split each batch. Default: what remains of the launcher's "
        "world, or else as few as --ep allows.",
        at_least=1,
    )
    ep: int = option(
        1,
        "The size of expert parallelism: the ranks, among a stage's DP x CP x TP, that split the experts.",
        aliases=("expert_model_parallel_size",),
        at_least=1,
    )
    ep_comm_overlap: bool = option(
        True,
        "Send tokens to the experts in two halves, each of which travels while the other is computed.",
        aliases=("overlap_moe_expert_parallel_comm",),
    )
    sequence_parallel: bool = option(True, "Split the activations between layers over the tensor-parallel ranks too.")
    tp_comm_overlap: bool = option(
        True, "Overlap tensor parallelism's transfers with the matmuls beside them, where those are large enough."
    )
    zero_stage: int = option(
        1,
        "What the data-parallel ranks shard: 0 nothing, 1 the optimizer's state, 2 also gradients, 3 also weights.",
        choices=(0, 1, 2, 3),
    )
    zero_shard_size: int | None = option(
        None, "Shard over this many of the DP x CP ranks, and replicate across the rest. Default: all.", at_least=1
    )
    offload: bool = option(False, "Keep what ZeRO shards in host memory, and update it there.")
    deepspeed: bool = option(False, "Let the DeepSpeed package do ZeRO's work.")
    deepspeed_config: str | None = option(
        None, "Read flags from this DeepSpeed JSON, with or without --deepspeed.", is_local=True
    )
    pipeline_schedule: str | None = option(
        None, "The order of a pipeline's work. Default: 1f1b, or interleaved with --virtual-stages.", choices=SCHEDULES
    )
    virtual_stages: int | None = option(
        None,
        "The number of stages on each pipeline rank. Default: 2 for interleaved and zbv, and otherwise 1.",
        aliases=("num_virtual_stages_per_pipeline_rank",),
        at_least=1,
    )
    pipeline_layers: tuple[int, ...] = option(
        (), "The number of layers in each stage. Default: balanced by cost.", at_least=0
    )
    # What a DeepSpeed JSON gives its zero_optimization section, beside the stage.
    deepspeed_tuning: Mapping[str, Any] = field(default_factory=dict, compare=False)

    @property
    def replicas(self) -> int:
        return self.dp or self.ep // math.gcd(self.ep, self.cp * self.tp)

    @property
    def world_size(self) -> int:
        return self.tp * self.pp * self.dp_cp

    @property
    def dp_cp(self) -> int:
        """Counts the ranks that hold the same part of the model, and so can shard it."""
        return self.replicas * self.cp

    @property
    def dp_shard(self) -> int:
        return min(self.zero_shard_size, self.dp_cp) if self.zero_shard_size and self.zero_stage else self.dp_cp

    @property
    def dp_replicate(self) -> int:
        return self.dp_cp // self.dp_shard

    @property
    def edp(self) -> int:
        """Counts the ranks that hold the same experts."""
        return self.dp_cp * self.tp // self.ep

    @property
    def edp_shard(self) -> int:
        """Counts the ranks that shard the same experts. They are as close as those that shard a dense weight."""
        return math.gcd(self.edp, -(-self.dp_shard * self.tp // self.ep))

    @property
    def edp_replicate(self) -> int:
        return self.edp // self.edp_shard

    @property
    def schedule(self) -> str:
        return self.pipeline_schedule or ("interleaved" if (self.virtual_stages or 1) > 1 else "1f1b")

    @property
    def stages(self) -> int:
        return self.pp * (self.virtual_stages or (2 if self.schedule in ("interleaved", "zbv") else 1))

    @property
    def defers_wgrads(self) -> bool:
        """Returns whether the schedule computes weight gradients apart from the backward pass, to fill its bubble."""
        return self.schedule in ("zero-bubble", "zbv")

    def check(self) -> None:
        require(self.zero_stage or not self.offload, "--offload moves what ZeRO shards, so it needs a stage above 0.")
        require(
            self.dp is None or self.dp_cp % self.dp_shard == 0,
            f"--zero-shard-size {self.zero_shard_size} does not divide the {self.dp_cp} ranks of DP x CP.",
        )
        require(
            self.dp_cp * self.tp % self.ep == 0,
            f"--ep {self.ep} does not divide a stage's {self.dp_cp * self.tp} ranks: DP {self.replicas} x CP {self.cp} "
            f"x TP {self.tp}.",
        )
        fixed = {"1f1b": 1, "zero-bubble": 1, "zbv": 2}.get(self.schedule)
        require(
            fixed is None or self.virtual_stages in (None, fixed),
            f"--pipeline-schedule {self.schedule} has {fixed} stage(s) on each rank, not --virtual-stages "
            f"{self.virtual_stages}. The interleaved schedule takes any number.",
        )
        require(
            len(self.pipeline_layers) in (0, self.stages),
            f"--pipeline-layers gives {len(self.pipeline_layers)} counts, but the pipeline has {self.stages} stages.",
        )

    def unused_flag_rules(self) -> list[UnusedFlagRule]:
        is_beyond = (self.zero_shard_size or 0) > self.dp_cp
        return [
            UnusedFlagRule(self.tp == 1, ["sequence_parallel", "tp_comm_overlap"], "at TP 1"),
            UnusedFlagRule(self.ep == 1, ["ep_comm_overlap"], "at EP 1"),
            UnusedFlagRule(self.zero_stage == 0, ["zero_shard_size"], "with --zero-stage 0"),
            UnusedFlagRule(is_beyond, ["zero_shard_size"], f"as DP x CP is only {self.dp_cp}"),
        ]

    def describe(self) -> str:
        cp = f" x CP {self.cp}" if self.cp > 1 else ""
        return f"TP {self.tp} x PP {self.pp}{cp} x DP {self.replicas}" + (f" (EP {self.ep})" if self.ep > 1 else "")

    def in_world(self, world_size: int | None, source: str = "The launcher started") -> Self:
        """Fills in DP. `world_size` is what a launcher started, or None if we start the ranks ourselves."""
        if world_size is None:
            return replace(self, dp=self.replicas)
        model_ranks = self.tp * self.pp * self.cp
        grid = f"--tp {self.tp} x --pp {self.pp}" + (f" x --cp {self.cp}" if self.cp > 1 else "")
        started = f"{source} {world_size} ranks"
        require(
            world_size % model_ranks == 0,
            f"{started}, which is not a multiple of {grid} = {model_ranks}.",
        )
        require(
            self.dp in (None, world_size // model_ranks),
            f"{started}, but {grid} x --dp {self.dp} needs {self.world_size}. "
            "Leave out --dp to use what remains of the world.",
        )
        return replace(self, dp=world_size // model_ranks)


@dataclass(frozen=True, kw_only=True)
class ComputeConfig(OptionGroup):
    """Device, precision and memory."""

    device: str | None = option(
        None,
        "The device to compute on. Default: cuda where there is a GPU, and otherwise cpu.",
        choices=("cpu", "cuda"),
    )
    distributed_backend: str | None = option(
        None, "Another way to name the device: nccl for cuda, gloo for cpu.", choices=("nccl", "gloo")
    )
    precision: str | None = option(
        None,
        "Compute in {}; gradients and master weights stay fp32. Default: fp32 on CPU, bf16 on GPU.",
        choices=("fp32", "bf16", "fp16"),
        switches=True,
    )
    fp8_format: str | None = option(
        None,
        "Run the matmuls of the layers' projections in FP8. hybrid casts gradients to E5M2, and all else to E4M3.",
        choices=("e4m3", "hybrid"),
    )
    fp8_recipe: str = option(
        "rowwise",
        "How FP8 is scaled. rowwise has a scale for each token and each row of a weight. tensorwise has one for each "
        "tensor, so its rounding follows the layout.",
    )
    fp8_wgrad: bool | None = option(
        None, "Compute weight gradients in FP8 too. Default: on with --fp8-recipe tensorwise only."
    )
    first_last_layers_bf16: bool = option(False, "Keep the first and the last layers out of FP8.")
    num_layers_at_start_in_bf16: int = option(
        1, "The number of first layers that --first-last-layers-bf16 keeps out of FP8.", at_least=0
    )
    num_layers_at_end_in_bf16: int = option(
        1, "The number of last layers that --first-last-layers-bf16 keeps out of FP8.", at_least=0
    )
    grad_reduce_in_bf16: bool = option(
        False, "Send gradients between replicas in bf16. That halves their traffic, and rounds them to 8 bits."
    )
    compile: bool | None = option(
        None, "Compile the layers with torch.compile, and on a GPU use our Triton kernels. Default: on GPU only."
    )
    use_cpu_initialization: bool | None = option(
        None,
        "Draw the initial weights on the host, which is slow and gives other values than a GPU draws. Default: on CPU "
        "only.",
    )
    checkpoint_activations: bool = option(False, "Keep only each layer's input, and recompute the rest in backward.")
    recompute_granularity: str | None = option(
        None,
        "What backward recomputes: all but matmuls and attention (selective, which costs little), a layer's "
        "attention, its MLP, or the whole layer (full).",
        choices=("selective", "attention", "mlp", "full"),
    )
    recompute_num_layers: int | None = option(None, "Recompute only this many layers of each stage.", at_least=1)
    recompute_method: str = option(
        "block",
        "block recomputes the first --recompute-num-layers of each stage. uniform recomputes every layer, as in "
        "Megatron.",
        choices=("block", "uniform"),
    )
    mlp_chunk_size: int | None = option(
        None, "Run the MLP on this many tokens at a time, and recompute it.", at_least=1
    )
    attention_backend: str | None = option(
        None,
        "The GPU kernel for attention without documents or a window. Default: flash if lengths vary, and otherwise "
        "PyTorch's choice, which is cudnn from Hopper on.",
        choices=("cudnn", "flash"),
    )
    use_apex: bool = option(False, "Use NVIDIA Apex's FusedAdam and FusedRMSNorm, which you have built yourself.")
    share_gpus: bool = option(False, "Let several ranks share a GPU. This tests NCCL on few cards, and is slow.")
    distributed_timeout_minutes: float | None = option(
        None, "How long a rank waits for another. Default: 10, and 3 more for each stage that compiles.", above=0
    )
    heartbeat_timeout_seconds: float = option(
        120.0,
        "How long a rank waits for one whose heartbeat has stopped, if that is less than "
        "--distributed-timeout-minutes.",
        above=0,
    )

    @property
    def recompute(self) -> str | None:
        is_full = self.checkpoint_activations or self.recompute_num_layers or self.recompute_method == "uniform"
        return self.recompute_granularity or ("full" if is_full else None)

    @property
    def recomputed_layers(self) -> int | None:
        """Returns how many layers of each stage are recomputed, or None for all."""
        return self.recompute_num_layers if self.recompute_method == "block" else None

    @property
    def fp8_follows_layout(self) -> bool:
        return self.fp8_format is not None and self.fp8_recipe == "tensorwise"

    @property
    def has_fp8_wgrad(self) -> bool:
        return self.fp8_follows_layout and self.fp8_wgrad is not False

    def check(self) -> None:
        check_fp8(self.fp8_format, self.fp8_recipe, self.fp8_wgrad, self.precision, self.device)
        require(
            not (self.mlp_chunk_size and self.recompute == "selective"),
            "--mlp-chunk-size recomputes the MLP's matmuls, which selective recomputation keeps. Use 'attention'.",
        )
        require(
            not self.checkpoint_activations or self.recompute == "full",
            f"--checkpoint-activations recomputes whole layers, but --recompute-granularity is {self.recompute}.",
        )

    def timeout(self, layout: LayoutConfig) -> timedelta:
        compiling = 3 * layout.pp if self.compile else 0  # in the first step, stages compile one after another
        return timedelta(minutes=self.distributed_timeout_minutes or 10 + compiling)

    def on_machine(self, has_gpu: bool) -> Self:
        """Fills in the defaults that depend on the device."""
        implied = {"nccl": "cuda", "gloo": "cpu", None: None}[self.distributed_backend]
        device = self.device or implied or ("cuda" if has_gpu else "cpu")
        backend = f"--distributed-backend {self.distributed_backend}"
        require(implied in (None, device), f"{backend} runs on {implied}, which contradicts --device {device}.")
        require(has_gpu or implied != "cuda", f"{backend} needs a GPU, and PyTorch finds none here. Use gloo.")
        on_gpu = device == "cuda"
        require(has_gpu or not on_gpu, "--device cuda was given, but PyTorch finds no GPU here. Use --device cpu.")
        return replace(
            self,
            device=device,
            precision=self.precision or ("bf16" if on_gpu else "fp32"),
            compile=on_gpu if self.compile is None else self.compile,
            use_cpu_initialization=not on_gpu if self.use_cpu_initialization is None else self.use_cpu_initialization,
        )
