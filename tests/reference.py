"""The independent reference: transformers with torch.optim.AdamW, in one process."""

import functools

import torch
import torch.nn.functional as F
import transformers

from tests.ranks import BATCH, CLIP, DECAY, EPS, LR, Outcome, RaggedSamples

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
}


def load_model(folder):
    model, report = transformers.AutoModelForCausalLM.from_pretrained(
        folder, dtype=torch.float32, attn_implementation="eager", output_loading_info=True
    )
    assert not any(report.values()), report
    return model


def mean_loss(model, arrays):
    logits = model(torch.from_numpy(arrays["tokens"])).logits
    return F.cross_entropy(logits.flatten(0, 1), torch.from_numpy(arrays["labels"]).flatten())


class References:
    def __init__(self, root):
        self.folder, self.train = functools.cache(self._folder), functools.cache(self._train)
        self._root = root

    def _folder(self, name):
        """Large weights and uneven norms, as small ones and all-ones would hide errors of rotation and order."""
        family, changes = MODELS[name]
        torch.manual_seed(0)
        config = transformers.AutoConfig.for_model(family, **_SHAPE | changes)
        model = transformers.AutoModelForCausalLM.from_config(config)
        for key, parameter in model.named_parameters():
            torch.nn.init.normal_(parameter, mean=1.0 if "norm" in key else 0.0, std=0.2)
        folder = self._root / name.replace(" ", "-")
        model.save_pretrained(folder)
        return folder

    def _train(self, name, steps=3, batch=BATCH, length=13, clip=CLIP, **sample_options):
        model = load_model(self.folder(name))
        parameters = dict(model.named_parameters())
        groups = [
            {"params": [p for p in parameters.values() if (p.ndim > 1) == decays], "weight_decay": DECAY * decays}
            for decays in (True, False)
        ]
        optimizer = torch.optim.AdamW(groups, lr=LR, eps=EPS)
        samples = RaggedSamples(model.config.vocab_size, length, **sample_options)
        losses, norms, gradients = [], [], []
        for step in range(steps):
            loss = mean_loss(model, samples.batch(range(step * batch, (step + 1) * batch)))
            loss.backward()
            losses.append(loss.item())
            gradients.append({key: parameter.grad.clone() for key, parameter in parameters.items()})
            norms.append(torch.nn.utils.clip_grad_norm_(parameters.values(), clip or torch.inf).item())
            optimizer.step()
            optimizer.zero_grad()
        valid_loss = mean_loss(model, samples.batch(range(steps * batch, (steps + 1) * batch))).item()
        return Outcome(losses, norms, gradients, {key: p.detach() for key, p in parameters.items()}, valid_loss)
