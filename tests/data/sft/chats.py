"""Small chats, and the samples that fine-tuning makes of them."""

from megatron_lite.config.sft import InstructionConfig, SftDataConfig
from megatron_lite.data.sft.encoder import SftEncoder
from megatron_lite.data.sft.examples import ExampleReader
from megatron_lite.data.sft.splits import open_sft_splits
from megatron_lite.data.tokenizers.tokenizer import load_tokenizer
from tests.tuning import TEMPLATE, write

WITH_TOOLS = "{% for tool in tools or [] %}{{ tool.function.name }} {% endfor %}" + TEMPLATE.replace(
    "{{ message.content }}",
    "{{ '' + message.content }}{% for call in message.tool_calls %} {{ call.function.name }}"
    "{% for key, value in call.function.arguments.items() %} {{ key }} {{ value }}{% endfor %}{% endfor %}",
).replace("message.role", "'assistant' if message.role == 'assistant' else 'user'")


def chat(*texts):
    return [{"role": ("user", "assistant")[turn % 2], "content": text} for turn, text in enumerate(texts)]


def samples_of(tokenizer, data, notices=None, target_length=50, stops=(), **options):
    config, tokenizer = SftDataConfig(train_data=(str(data),), **options), load_tokenizer(tokenizer)
    reader = ExampleReader(config, tokenizer, has_encoder=False)
    encoder = SftEncoder(tokenizer, config, target_length, has_encoder=False, stop_ids=stops)
    return open_sft_splits(config, InstructionConfig(), reader, encoder, 0, [] if notices is None else notices)["train"]


def batch_of(tokenizer, messages, tmp_path, **options):
    """Takes a record in place of the messages too."""
    record = messages if isinstance(messages, dict) else {"messages": messages}
    batch = samples_of(tokenizer, write(tmp_path / "chat.jsonl", [record]), **options).batch([0])
    return batch["tokens"][0].tolist(), [label for label in batch["labels"][0].tolist() if label >= 0]


CALL = {"name": "w5", "arguments": {"w6": "w7"}}
QUESTION, RESULT, ANSWER = chat("w1")[0], {"role": "tool", "content": "w2"}, {"role": "assistant", "content": "w3"}
TOOLS = [{"type": "function", "function": {"name": "w5"}}]
