"""Tiny models with a tokenizer, and records to tune them on."""

import json
import random
import shutil

import tokenizers

from tests.commands import read_metrics, run

WORDS = [f"w{number}" for number in range(90)]
SPECIAL = ["<pad>", "</s>", "<s>", "<unk>", "<user>", "<assistant>"]
TEMPLATE = (
    "{{ bos_token }}{% for message in messages %}<{{ message.role }}> {{ message.content }}{{ eos_token }}{% endfor %}"
    "{% if add_generation_prompt %}<assistant>{% endif %}"
)


def with_tokenizer(model, folder, template=TEMPLATE):
    shutil.copytree(model, folder)
    vocabulary = {word: number for number, word in enumerate([*SPECIAL, *WORDS, "Answer:"])}
    tokenizer = tokenizers.Tokenizer(tokenizers.models.WordLevel(vocabulary, "<unk>"))
    tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.WhitespaceSplit()
    tokenizer.add_special_tokens(SPECIAL)
    tokenizer.save(str(folder / "tokenizer.json"))
    settings = {"bos_token": "<s>", "eos_token": "</s>", "chat_template": template}
    (folder / "tokenizer_config.json").write_text(json.dumps(settings | {"tokenizer_class": "PreTrainedTokenizerFast"}))
    return folder


def ids(text):
    return [[*SPECIAL, *WORDS, "Answer:"].index(word) for word in text.split()]


def records(count, seed=0):
    draw = random.Random(seed)
    return [
        {key: " ".join(draw.choices(WORDS, k=draw.randint(1, most))) for key, most in (("source", 12), ("target", 6))}
        for _ in range(count)
    ]


def write(path, rows):
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return path


def read(path):
    return [json.loads(line) for line in path.read_text().splitlines()]


def finetune(flags, metrics):
    """The training rows and the evaluation rows."""
    run("finetune", f"--device cpu --log-interval 1 --max-target-length 8 --metrics-file {metrics} {flags}")
    return read_metrics(metrics), read_metrics(metrics, "valid_loss")


def pairs(count, seed=0):
    """Preference pairs. The answers begin with a space, so that they can be joined to the prompt."""
    return [
        {"prompt": first["source"], "chosen": " " + first["target"], "rejected": f" {second['target']} w1"}
        for first, second in zip(records(count, seed), records(count, seed + 1000), strict=True)
    ]
