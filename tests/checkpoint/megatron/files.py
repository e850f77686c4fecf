"""Lets megatron-core build, run and save small GPTs on gloo ranks, with all else that Megatron-LM saves beside them."""

import queue
import random
import zlib
from argparse import Namespace
from contextlib import ExitStack, nullcontext
from dataclasses import dataclass, field, fields
from unittest import mock

import numpy as np
import torch
import torch.distributed as dist
import torch.nn.functional as F

RANKS, VOCABULARY, PADDED = 4, 51, 64
TOKENS = torch.randint(VOCABULARY, (1, 12), generator=torch.Generator().manual_seed(0))
# Args as Megatron-LM stores them, for small models.
GPT = {
    **{"num_layers": 4, "hidden_size": 16, "num_attention_heads": 4, "ffn_hidden_size": 24, "kv_channels": 8},
    **{"max_position_embeddings": 16, "vocab_size": VOCABULARY, "make_vocab_size_divisible_by": 16},
    **{"position_embedding_type": "learned_absolute", "rotary_base": 10000, "rotary_percent": 1.0},
    **{"untie_embeddings_and_output_weights": False, "swiglu": False, "squared_relu": False, "add_bias_linear": True},
    **{"bias_gelu_fusion": True, "normalization": "LayerNorm", "norm_epsilon": 1e-5, "use_rope_scaling": False},
    **{"group_query_attention": False, "num_query_groups": 1, "num_experts": None, "multi_latent_attention": False},
    **{"hidden_dropout": 0.0, "attention_dropout": 0.0, "rotary_seq_len_interpolation_factor": None},
    **{"tensor_model_parallel_size": 1, "pipeline_model_parallel_size": 1, "expert_model_parallel_size": 1},
    **{"virtual_pipeline_model_parallel_size": None, "expert_tensor_parallel_size": None},
}
LLAMA = GPT | {
    **{"position_embedding_type": "rope", "untie_embeddings_and_output_weights": True, "swiglu": True},
    **{"add_bias_linear": False, "normalization": "RMSNorm", "group_query_attention": True, "num_query_groups": 2},
}
MIXTRAL = LLAMA | {"num_layers": 2, "num_experts": 4, "moe_ffn_hidden_size": 12}


def layout(tp=1, pp=1, ep=1, virtual=None, expert_tp=None):
    sizes = {"tensor_model": tp, "pipeline_model": pp, "expert_model": ep, "virtual_pipeline_model": virtual}
    return {f"{axis}_parallel_size": size for axis, size in (sizes | {"expert_tensor": expert_tp or tp}).items()}


@dataclass(frozen=True)
class Case:
    args: dict
    metadata: dict = field(default_factory=dict)  # how torch_dist names and stacks the tensors


CASES = {
    "gpt": Case(GPT | layout(tp=2, pp=2, virtual=2)),
    "llama": Case(LLAMA | layout(tp=2, pp=2) | {"rotary_base": 50, "use_rope_scaling": True, "norm_epsilon": 0.01}),
    "fewer-kv-heads-than-ranks": Case(
        LLAMA
        | layout(tp=4)
        | {"num_layers": 2, "qk_layernorm": True, "add_qkv_bias": True, "rotary_interleaved": True}
        | {"rotary_percent": 0.5, "rotary_seq_len_interpolation_factor": 2, "no_rope_freq": 2},
        {"singleton_local_shards": True},
    ),
    "uneven-stages": Case(
        GPT
        | layout(pp=2)
        | {"num_layers_in_first_pipeline_stage": 1, "squared_relu": True, "position_embedding_type": "rope"}
        | {"window_size": (3, 0), "window_attn_skip_freq": 2, "softmax_type": "learnable"},
        {"non_homogeneous_layers": True},
    ),
    "exact-gelu": Case(GPT | layout() | {"num_layers": 1, "kv_channels": 4, "bias_gelu_fusion": False}),
    "mixtral": Case(MIXTRAL | layout(pp=2, ep=2)),
    "experts-split": Case(MIXTRAL | layout(tp=2, ep=2) | {"moe_router_pre_softmax": True}),
    "experts-with-biases": Case(MIXTRAL | layout(ep=2) | {"add_bias_linear": True}, {"singleton_local_shards": True}),
    "grouped-experts": Case(
        MIXTRAL
        | layout(tp=2, ep=2)
        | {"moe_grouped_gemm": True, "moe_use_legacy_grouped_gemm": True}
        | {"moe_shared_expert_intermediate_size": 10, "moe_shared_expert_gate": True}
    ),
    "deepseek": Case(
        MIXTRAL
        | layout(tp=2, ep=4, expert_tp=1)
        | {"num_experts": 8, "moe_layer_freq": [0, 1], "moe_shared_expert_intermediate_size": 24}
        | {"moe_router_score_function": "sigmoid", "moe_router_enable_expert_bias": True}
        | {"moe_router_num_groups": 2, "moe_router_group_topk": 1, "moe_router_topk_scaling_factor": 2.5}
        | {"multi_latent_attention": True, "group_query_attention": False, "qk_layernorm": True, "norm_epsilon": 1e-6}
        | {"q_lora_rank": 6, "kv_lora_rank": 10, "qk_head_dim": 4, "qk_pos_emb_head_dim": 8, "v_head_dim": 12}
        | {"rotary_scaling_factor": 4.0, "mscale": 1.0, "mscale_all_dim": 0.7, "cache_mla_latents": False}
    ),
}


def write_cases(folder, world):
    """Writes each case in both formats, and the logits that Megatron computes for TOKENS."""
    from megatron.core import parallel_state

    with _without_cuda():
        for name, case in CASES.items():
            args = Namespace(**case.args)
            parallel_state.initialize_model_parallel(
                **{key: value for key, value in case.args.items() if key.endswith("parallel_size")}
            )
            chunks = _build(args, parallel_state)
            logits = _forward(chunks, args, parallel_state)
            _save(chunks, args, case.metadata, folder / name, parallel_state)
            if dist.get_rank() == 0:
                torch.save(logits, folder / name / "logits.pt")
            parallel_state.destroy_model_parallel()


def _without_cuda():
    def on_cpu(function):
        return lambda *arguments, **options: function(
            *arguments, **options | ({"device": "cpu"} if options.get("device") == "cuda" else {})
        )

    def grouped_matmul(tokens, weights, counts, trans_b):
        return torch.cat([own @ weight for own, weight in zip(tokens.split(counts.tolist()), weights, strict=True)])

    from megatron.core.tensor_parallel.random import get_cuda_rng_tracker
    from megatron.core.transformer.dot_product_attention import DotProductAttention

    def with_value_size(self, *arguments, k_channels=None, v_channels=None, plain=DotProductAttention.__init__, **rest):
        """Latent attention passes two sizes that only Transformer Engine's attention takes."""
        plain(self, *arguments, **rest)
        if v_channels:
            self.hidden_size_per_partition = v_channels * self.num_attention_heads_per_partition

    patches = {
        "torch.cuda.current_device": lambda: "cpu",
        "torch.cuda.synchronize": lambda: None,
        "torch.ones": on_cpu(torch.ones),
        "megatron.core.dist_checkpointing.strategies.filesystem_async._get_write_results_queue": queue.Queue,
        "megatron.core.transformer.moe.grouped_gemm_util.ops": Namespace(gmm=grouped_matmul),
        "megatron.core.transformer.moe.grouped_gemm_util.grouped_gemm": "the stand-in above",
        "megatron.core.transformer.moe.moe_utils.te_general_gemm": None,  # undefined without Transformer Engine
        "megatron.core.transformer.multi_latent_attention.TELinear": type("TELinear", (), {}),  # likewise
    }
    stack = ExitStack()
    for target, replacement in patches.items():
        stack.enter_context(mock.patch(target, replacement, create=True))
    stack.enter_context(mock.patch.object(get_cuda_rng_tracker(), "fork", lambda *names: nullcontext()))
    stack.enter_context(mock.patch.object(DotProductAttention, "__init__", with_value_size))
    stack.enter_context(torch.compiler.set_stance("force_eager"))
    return stack


def _build(args, state):
    """As Megatron-LM's gpt_builder does."""
    from megatron.core.activations import squared_relu
    from megatron.core.models.gpt import GPTModel
    from megatron.core.models.gpt.gpt_layer_specs import get_gpt_decoder_block_spec
    from megatron.core.transformer import MLATransformerConfig, TransformerConfig

    config_class = MLATransformerConfig if args.multi_latent_attention else TransformerConfig
    options = {each.name: getattr(args, each.name) for each in fields(config_class) if hasattr(args, each.name)}
    is_gelu = not (args.swiglu or args.squared_relu)
    options |= {
        "activation_func": F.gelu if is_gelu else F.silu if args.swiglu else squared_relu,
        "bias_activation_fusion": is_gelu and args.bias_gelu_fusion,
        "gated_linear_unit": args.swiglu,
        "num_query_groups": args.num_query_groups if args.group_query_attention else None,
        "num_moe_experts": args.num_experts,
        "layernorm_epsilon": args.norm_epsilon,
    }
    config = config_class(**options, use_cpu_initialization=True, pipeline_dtype=torch.float32)
    virtual, pp = args.virtual_pipeline_model_parallel_size, state.get_pipeline_model_parallel_rank()
    chunks = []
    for stage in range(virtual) if virtual else [None]:
        is_first = pp == 0 and not stage
        is_last = pp == args.pipeline_model_parallel_size - 1 and stage in (None, (virtual or 0) - 1)
        spec = get_gpt_decoder_block_spec(config, False, normalization=args.normalization, vp_stage=stage)
        with mock.patch("torch.Tensor.cuda", lambda tensor: tensor):
            model = GPTModel(
                *(config, spec, PADDED, args.max_position_embeddings, is_first, is_last),
                parallel_output=False,
                share_embeddings_and_output_weights=not args.untie_embeddings_and_output_weights,
                position_embedding_type=args.position_embedding_type,
                rotary_percent=args.rotary_percent,
                rotary_base=args.rotary_base,
                rope_scaling=args.use_rope_scaling,
                seq_len_interpolation_factor=args.rotary_seq_len_interpolation_factor,
                vp_stage=stage,
            )
        _randomize(model, args, (pp, stage), state)
        chunks.append(model.eval())
    config.bf16 = config.moe_grouped_gemm  # only to pass an assertion of its kernel; the weights stay fp32
    return chunks


def _randomize(model, args, stage, state):
    """Gives every tensor values of its own, the norms and biases too, but its replicas the same."""
    biases = [(name, buffer) for name, buffer in model.named_buffers() if name.endswith("expert_bias")]
    for name, tensor in [*model.named_parameters(), *biases]:
        is_split = getattr(tensor, "tensor_model_parallel", False) or "softmax_offset" in name
        key = name, stage, is_split and state.get_tensor_model_parallel_rank()
        if ".experts." in name:
            key = name, stage, state.get_expert_tensor_parallel_rank(), state.get_expert_model_parallel_rank()
        if not args.untie_embeddings_and_output_weights and ("word_embeddings" in name or "output_layer" in name):
            key = state.get_tensor_model_parallel_rank()
        values = torch.randn(tensor.shape, generator=torch.Generator().manual_seed(zlib.crc32(repr(key).encode())))
        tensor.data.copy_(0.3 * values + name.endswith("norm.weight"))


@torch.no_grad()
def _forward(chunks, args, state):
    hidden, group = [None], state.get_pipeline_model_parallel_group()
    for model in chunks:
        for pp in range(args.pipeline_model_parallel_size):
            if pp == group.rank():
                model.set_input_tensor(hidden[0])
                hidden = [model(TOKENS, torch.arange(TOKENS.shape[1])[None], None)]
            dist.broadcast_object_list(hidden, group=group, group_src=pp)
    return hidden[0][0, :, :VOCABULARY].clone()


def _save(chunks, args, metadata, folder, state):
    """As Megatron-LM's save_checkpoint does."""
    from megatron.core import dist_checkpointing
    from megatron.core.enums import ModelType
    from megatron.core.transformer.enums import AttnBackend

    objects = {"model_type": ModelType.encoder_or_decoder, "attention_backend": AttnBackend.auto}
    args = Namespace(**vars(args), **objects, params_dtype=torch.float32)
    common = {"args": args, "checkpoint_version": 3.0, "iteration": 7}
    rng = [{"python": random.getstate(), "numpy": np.random.get_state(), "torch": torch.get_rng_state()}]
    models = {f"model{number}" if len(chunks) > 1 else "model": model for number, model in enumerate(chunks)}
    tp, pp = state.get_tensor_model_parallel_rank(), state.get_pipeline_model_parallel_rank()
    for kind in ("torch", "torch_dist"):
        (folder / kind / "iter_0000007").mkdir(parents=True, exist_ok=True)
        (folder / kind / "latest_checkpointed_iteration.txt").write_text("7")

    name = f"mp_rank_{tp:02}" + (f"_{pp:03}" if args.pipeline_model_parallel_size > 1 else "")
    name += f"_{state.get_expert_model_parallel_rank():03}" if args.expert_model_parallel_size > 1 else ""
    if state.get_expert_data_parallel_rank() == 0:
        (own := folder / "torch/iter_0000007" / name).mkdir()
        states = {key: model.state_dict_for_save_checkpoint() for key, model in models.items()}
        torch.save(common | states | {"rng_state": rng}, own / "model_optim_rng.pt")

    metadata = metadata | {"dp_cp_group": state.get_data_parallel_group(with_context_parallel=True)}
    states = {key: model.sharded_state_dict(metadata=metadata) for key, model in models.items()}
    rank = dist.get_rank()
    states["rng_state"] = dist_checkpointing.mapping.ShardedObject("rng_state", rng, (RANKS,), (rank,))
    states["optimizer"] = dist_checkpointing.ShardedTensor.from_rank_offsets(
        "optimizer.state.exp_avg.embedding.word_embeddings.weight", torch.ones(2, 2), (0, rank, RANKS)
    )
    dist.barrier()
    dist_checkpointing.save(common | states, str(folder / "torch_dist/iter_0000007"))
