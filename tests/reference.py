"""The independent reference: transformers with torch.optim.AdamW, in one process."""

import copy
import functools
import tempfile

import torch
import torch.nn.functional as F
import transformers

from megatron_lite.checkpoint.loading import open_model
from megatron_lite.layers.router import BIAS
from megatron_lite.sharding.parameters import LogicalTensor
from tests.models.tiny_families import TINY_FAMILIES
from tests.ranks import BATCH, CLIP, DECAY, EPS, LR, AdapterWeights, Outcome, ragged

transformers.logging.set_verbosity_error()
transformers.logging.disable_progress_bar()

_SHAPE = {
    "vocab_size": 101,
    "hidden_size": 24,
    "intermediate_size": 41,
    "num_hidden_layers": 3,
    "num_attention_heads": 6,
    "num_key_value_heads": 2,
    "head_dim": 8,
    "max_position_embeddings": 64,
    "tie_word_embeddings": False,
    "bos_token_id": 1,
    "eos_token_id": 2,
}
_STRETCH = {"rope_theta": 100.0, "factor": 4.0, "original_max_position_embeddings": 16}
_EXPERTS = {"num_experts_per_tok": 2, "router_aux_loss_coef": 0.0}
MODELS = {
    "untied": ("llama", {}),
    "tied": ("llama", {"tie_word_embeddings": True, "num_hidden_layers": 5}),
    "nine heads": ("llama", {"hidden_size": 36, "num_attention_heads": 9, "num_key_value_heads": 3}),
    "one kv head": ("llama", {"num_key_value_heads": 1}),
    "wide": ("llama", {"vocab_size": 777, "intermediate_size": 850}),  # shares come in units of 64
    "biases": ("llama", {"attention_bias": True, "mlp_bias": True}),
    "linear rope": ("llama", {"rope_parameters": {"rope_type": "linear", "rope_theta": 100.0, "factor": 2.0}}),
    "llama3": (
        "llama",
        {"rope_parameters": {"rope_type": "llama3", "low_freq_factor": 0.5, "high_freq_factor": 2.0, **_STRETCH}},
    ),
    "yarn": ("llama", {"rope_parameters": {"rope_type": "yarn", **_STRETCH}}),
    "mistral": ("mistral", {"sliding_window": 5}),
    "qwen2": ("qwen2", {"use_sliding_window": True, "sliding_window": 4, "max_window_layers": 1}),
    "qwen3": ("qwen3", {"tie_word_embeddings": True}),
    "mixtral": ("mixtral", {"num_local_experts": 7, "sliding_window": 5, **_EXPERTS}),
    "qwen2 moe": (
        "qwen2_moe",
        {"num_experts": 7, "moe_intermediate_size": 11, "shared_expert_intermediate_size": 19, "mlp_only_layers": [1]}
        | {"use_sliding_window": True, "sliding_window": 4, "max_window_layers": 2, **_EXPERTS},
    ),
    "qwen3 moe": (
        "qwen3_moe",
        {"num_experts": 12, "moe_intermediate_size": 8, "norm_topk_prob": True, "tie_word_embeddings": True}
        | {**_EXPERTS, "num_experts_per_tok": 4},
    ),
    "olmoe": ("olmoe", {"num_experts": 7, "head_dim": 4, "clip_qkv": 1.5, "pad_token_id": None, **_EXPERTS}),
    "one busy expert": (
        "qwen3_moe",
        {"num_experts": 7, "moe_intermediate_size": 8, **_EXPERTS, "num_experts_per_tok": 1},
    ),
}


_T5_SHAPE = {
    **{
        "vocab_size": 101,
        "d_model": 24,
        "d_ff": 41,
        "num_heads": 3,
        "d_kv": 6,
        "num_layers": 2,
        "num_decoder_layers": 3,
    },
    **{"relative_attention_num_buckets": 8, "relative_attention_max_distance": 9},
    **{"dropout_rate": 0.0, "decoder_start_token_id": 0},
}
T5_MODELS = {
    "t5": ("t5", {}),
    "flan": ("t5", {"feed_forward_proj": "gated-gelu", "tie_word_embeddings": False, "num_heads": 4}),
    "mt5": ("mt5", {}),
}
ALL_MODELS = MODELS | TINY_FAMILIES | T5_MODELS


def model_class(config):
    return transformers.AutoModelForSeq2SeqLM if config.is_encoder_decoder else transformers.AutoModelForCausalLM


def load_model(folder):
    model, report = model_class(transformers.AutoConfig.from_pretrained(folder)).from_pretrained(
        folder,
        dtype=torch.float32,
        attn_implementation="eager",
        experts_implementation="eager",
        output_loading_info=True,
    )
    assert not any(report.values()), report
    return model


def seq2seq_outputs(model, arrays):
    source, lengths, labels = (torch.from_numpy(arrays[key]) for key in ("source", "source_lengths", "labels"))
    return model(input_ids=source, attention_mask=torch.arange(source.shape[1]) < lengths[:, None], labels=labels)


def with_adapters(model, targets):
    """PEFT's, at rank 3, with the weights that `build_engine` gives ours."""
    import peft

    model = peft.get_peft_model(model, peft.LoraConfig(r=3, lora_alpha=6, target_modules=list(targets) or "all-linear"))
    trained = {key: parameter for key, parameter in model.named_parameters() if parameter.requires_grad}
    trained = {key.removeprefix("base_model.model.").replace(".default", ""): each for key, each in trained.items()}
    for name, parameter in trained.items():
        AdapterWeights(0).read_into(parameter.data, LogicalTensor(name, tuple(parameter.shape)).whole())
    return model.eval(), trained


def mean_loss(model, arrays):
    if "source" in arrays:
        return seq2seq_outputs(model, arrays).loss
    tokens = torch.from_numpy(arrays["tokens"])
    if "documents" in arrays:  # each as a sample of its own, which needs no trust in any mask
        lengths = [torch.from_numpy(row).unique_consecutive(return_counts=True)[1] for row in arrays["documents"]]
        logits = torch.cat(
            [model(each[None]).logits[0] for each in tokens.flatten().split(torch.cat(lengths).tolist())]
        )
    else:
        logits = model(tokens).logits.flatten(0, 1)
    return F.cross_entropy(logits, torch.from_numpy(arrays["labels"]).flatten())


def by_logical_name(tensors):
    """Cuts transformers' stacked experts into a matrix for each."""
    result = {}
    for name, tensor in tensors.items():
        prefix, _, stacked = name.partition(".experts.")
        projections = {"gate_up_proj": ("gate_proj", "up_proj"), "down_proj": ("down_proj",), "": ()}[stacked]
        if not projections:
            result[name] = tensor
        for expert, matrices in enumerate(tensor if projections else ()):
            for projection, matrix in zip(projections, matrices.chunk(len(projections)), strict=True):
                result[f"{prefix}.experts.{expert}.{projection}.weight"] = matrix
    return result


def through_files(model, tensors):
    """Names and cuts tensors like our weights, by importing them as the model's. A wrong cut shows in the loss."""
    model = copy.deepcopy(model)
    for key, parameter in model.named_parameters():
        parameter.data.copy_(tensors[key])
    with tempfile.TemporaryDirectory() as folder:
        model.save_pretrained(folder)
        weights = open_model(folder).weights
        return {key: weights.read(key) for key in weights.tensors}


class References:
    def __init__(self, root):
        self.folder, self.train = functools.cache(self._folder), functools.cache(self._train)
        self._root = root

    def _folder(self, name):
        """Large weights and uneven norms, as small ones and all-ones would hide errors of rotation and order."""
        family, changes = ALL_MODELS[name]
        torch.manual_seed(0)
        settings = (_T5_SHAPE if name in T5_MODELS else _SHAPE) | changes
        config = transformers.AutoConfig.for_model(family, **{k: v for k, v in settings.items() if v is not ...})
        model = model_class(config).from_config(config)
        if name in ("flan", "mt5"):  # transformers 5 unties a T5 only when it loads one
            model.lm_head.weight = torch.nn.Parameter(model.shared.weight.clone())
        for key, parameter in model.named_parameters():
            is_norm = "norm" in key or ".ln_" in key  # some multiply by 1 + their weight, which then starts at 0
            torch.nn.init.normal_(parameter, mean=parameter.mean().item() if is_norm else 0.0, std=0.2)
            if key.endswith("Attention.q.weight"):  # T5 does not scale its scores, and sharp ones magnify rounding
                parameter.data /= config.d_kv
            if name == "one busy expert" and "embed" in key:  # all tokens then share a direction
                parameter.data[:, 0] = 10.0
            if name == "one busy expert" and key.endswith("mlp.gate.weight"):
                parameter.data.mul_(0.1)[int(key.split(".")[2]), 0] = 0.7  # in layer N it is expert N
        for key, buffer in model.named_buffers():
            if key.endswith(BIAS):
                torch.nn.init.normal_(buffer, std=0.1)
        folder = self._root / name.replace(" ", "-")
        model.save_pretrained(folder)
        return folder

    def _train(
        self, name, steps=3, batch=BATCH, length=13, clip=CLIP, lora=None, routing=None, recipe=None, **sample_options
    ):
        model = load_model(self.folder(name))
        model, parameters = (model, dict(model.named_parameters())) if lora is None else with_adapters(model, lora)
        in_our_names = functools.partial(through_files, model) if name in TINY_FAMILIES else by_logical_name
        matrices = {key for key, parameter in parameters.items() if parameter.ndim > 1 and not key.endswith("bias")}
        groups = [
            {
                "params": [p for key, p in parameters.items() if (key in matrices) == decays],
                "weight_decay": DECAY * decays,
            }
            for decays in (True, False)
        ]
        optimizer = torch.optim.AdamW(groups, lr=LR, eps=EPS)
        logical = by_logical_name({key: parameter.data for key, parameter in parameters.items()}) if recipe else {}
        optimizers = recipe.optimizers(logical) if recipe else [optimizer]
        samples = ragged(name in T5_MODELS, model.config.vocab_size, length, **sample_options)
        losses, norms, gradients = [], [], []
        routers = routing and routing.attach(model)
        for step in range(steps):
            arrays = samples.batch(range(step * batch, (step + 1) * batch))
            loss = mean_loss(model, arrays)
            (loss + routers.end_step(arrays["labels"]) if routers else loss).backward()
            losses.append(loss.item())
            named = in_our_names({key: parameter.grad.clone() for key, parameter in parameters.items()})
            gradients.append({key: gradient for key, gradient in named.items() if not key.endswith(BIAS)})
            norms.append(torch.nn.utils.clip_grad_norm_(parameters.values(), clip or torch.inf).item())
            for key, gradient in by_logical_name({key: p.grad for key, p in parameters.items() if recipe}).items():
                logical[key].grad = gradient
            for each in optimizers:
                each.step()
            optimizer.zero_grad()
        valid_loss = mean_loss(model, samples.batch(range(steps * batch, (steps + 1) * batch))).item()
        weights = in_our_names({key: p.detach() for key, p in parameters.items()})
        if routers:
            return Outcome(losses, norms, gradients, weights | routers.biases(), valid_loss, routers.metrics)
        return Outcome(losses, norms, gradients, weights, valid_loss)


def gradients_of(model, loss, name):
    """The gradients of a loss under our names, for the tiny model `name`, of the parameters that are trained."""
    trained = {key: parameter for key, parameter in model.named_parameters() if parameter.requires_grad}
    gradients = torch.autograd.grad(loss, list(trained.values()), materialize_grads=True)
    named = {
        key.removeprefix("base_model.model.").replace(".default", ""): g
        for key, g in zip(trained, gradients, strict=True)
    }
    return through_files(model, named) if name in TINY_FAMILIES else by_logical_name(named)


def disturbed(source, folder, seed=1):
    """Saves the model of `source` with other weights."""
    torch.manual_seed(seed)
    model = load_model(source)
    for parameter in model.parameters():
        parameter.data += 0.05 * torch.randn_like(parameter)
    model.save_pretrained(folder)
    return folder
