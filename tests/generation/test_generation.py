"""Generation equals transformers' token for token, while sharded."""

import json
from collections import Counter
from functools import cache, partial

import numpy as np
import pytest
import torch
import transformers

from megatron_lite.config.decoding import DecodingConfig
from megatron_lite.generation.generator import Generator
from megatron_lite.generation.search import sample
from tests.commands import column, read_metrics, refusal, run
from tests.ranks import build_engine, on_ranks, read_flags
from tests.reference import load_model
from tests.tuning import records, with_tokenizer

# With so many ways to stop, rows and ranks finish at different times.
STOPS, NEW_TOKENS = (2, 17, 33, 40, 58, 71, 90), 9
PROMPTS = [np.random.default_rng(at).integers(3, 101, size=length) for at, length in enumerate((4, 1, 7, 3, 9, 2, 5))]
SEARCHES = [{}, {"num_beams": 3}, {"num_beams": 2, "length_penalty": 0.3}]


def _generate(searches, flags, world):
    engine, settings = build_engine(f"{flags} --seq-length 20", world)
    configs = [DecodingConfig(max_target_length=NEW_TOKENS, **search) for search in searches]
    generators = [Generator(config, 101, frozenset(STOPS)) for config in configs]
    results = [each.generate(engine, dict(enumerate(PROMPTS)), settings.run.micro_batch_size) for each in generators]
    engine.zero.wait()
    return results


def generate(flags, searches=SEARCHES):
    settings = read_flags(flags)
    ranks = on_ranks(settings.layout.world_size, partial(_generate, searches), flags, device=settings.compute.device)
    joined = [{} for _ in searches]
    for results in ranks:
        for whole, share in zip(joined, results, strict=True):
            assert all(whole.setdefault(number, tokens) == tokens for number, tokens in share.items())
    return [[whole[number] for number in range(len(PROMPTS))] for whole in joined]


@cache
def expected(folder, searches=3):
    model = load_model(folder)

    def one(prompt, search):
        details = {"max_new_tokens": NEW_TOKENS, "eos_token_id": list(STOPS), "pad_token_id": 0, "do_sample": False}
        tokens = torch.from_numpy(prompt)[None]
        output = model.generate(tokens, attention_mask=torch.ones_like(tokens), use_cache=False, **details, **search)
        return output[0, 1 if model.config.is_encoder_decoder else len(prompt) :].tolist()

    return [[one(prompt, search) for prompt in PROMPTS] for search in SEARCHES[:searches]]


@pytest.mark.parametrize(
    ("model", "layout"),
    [
        *(
            (model, layout)
            for model in ("untied", "flan")
            for layout in (
                "--micro-batch-size 7",
                "--tp 3 --micro-batch-size 4",
                "--pp 3 --micro-batch-size 2",
                "--dp 3 --zero-stage 3 --micro-batch-size 2",  # two ranks have nothing in the last round
                "--tp 2 --pp 2 --dp 2 --zero-stage 3 --pipeline-schedule zbv --micro-batch-size 4",
            )
        ),
        ("t5", "--dp 2 --zero-stage 3 --deepspeed --micro-batch-size 4"),
        pytest.param("mistral", "--cp 2 --micro-batch-size 4", marks=pytest.mark.quick),
        ("qwen2 moe", "--ep 3 --micro-batch-size 2"),
        ("olmoe", "--ep 4 --tp 2 --cp 2 --micro-batch-size 4"),
        ("qwen3", "--tp 2 --no-sequence-parallel --compile --micro-batch-size 7"),
        *(pytest.param(model, "--device cuda --fp32", marks=pytest.mark.gpu) for model in ("untied", "flan")),
    ],
)
def test_greedy_and_beams_equal_transformers(references, model, layout):
    assert generate(f"--load {references.folder(model)} {layout}") == expected(references.folder(model))


@pytest.mark.parametrize("model", ["untied", "flan"])
def test_those_prompts_end_at_different_times_and_beams_matter(references, model):
    greedy, beams, _ = expected(references.folder(model))
    assert greedy != beams and len({len(tokens) for tokens in greedy}) > 1


def test_samples_follow_the_seed_alone(references):
    flags, search = f"--load {references.folder('untied')}", [{"temperature": 0.8, "top_p": 0.9}]
    alone = generate(f"{flags} --micro-batch-size 7", search)
    assert alone[0] != expected(references.folder("untied"))[0]
    assert generate(f"{flags} --tp 2 --dp 2 --micro-batch-size 2", search) == alone


@pytest.mark.parametrize("details", [{"temperature": 0.7}, {"top_k": 4}, {"top_p": 0.6}, {"top_k": 5, "top_p": 0.7}])
def test_sampling_has_transformers_distribution(details):
    logits = scores = torch.randn(1, 12, generator=torch.Generator().manual_seed(1))
    for name, value in details.items():
        scores = getattr(transformers, f"{name.title().replace('_', '')}LogitsWarper")(value)(None, scores)
    evenly = (torch.arange(1000, dtype=torch.float64) + 0.5) / 1000
    counts = Counter(sample(logits.expand(1000, -1), DecodingConfig(**details), evenly)[:, 0, 1].tolist())
    assert [counts[token] / 1000 for token in range(12)] == pytest.approx(scores.softmax(1)[0].tolist(), abs=1.1e-3)


def test_the_command_translates_as_transformers_does(tmp_path, capsys):
    name, prompt = "google-t5/t5-small", "translate English to German: The house is small."
    tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    output = load_model(name).generate(**tokenizer(prompt, return_tensors="pt"), max_new_tokens=12, num_beams=2)
    flags = f"--load {name} --device cpu --max-target-length 12 --num-beams 2"
    run("generate", f"{flags} --prompt '{prompt}'")
    assert capsys.readouterr().out == tokenizer.decode(output[0], skip_special_tokens=True) + "\n"
    (tmp_path / "in.csv").write_text(f"id,source\n1,{prompt}\n")
    run("generate", f"{flags} --pp 2 --input {tmp_path}/in.csv --output {tmp_path}/out.jsonl")
    assert json.loads((tmp_path / "out.jsonl").read_text())["ids"] == output[0, 1:].tolist()


def test_a_long_input_is_written_in_order_whatever_its_rounds(references, tmp_path):
    model = with_tokenizer(references.folder("mistral"), tmp_path / "model")
    (tmp_path / "in.jsonl").write_text("".join(json.dumps(row) + "\n" for row in records(35)))
    flags = f"--load {model} --device cpu --input {tmp_path}/in.jsonl --max-target-length 2 --temperature 1"
    written = []
    for layout in ("--micro-batch-size 35", "--micro-batch-size 1 --cp 2"):
        run("generate", f"{flags} {layout} --output {tmp_path}/out.jsonl")
        written.append(read_metrics(tmp_path / "out.jsonl", "source"))
    assert written[0] == written[1] and column(written[0], "source") == column(records(35), "source")
    assert "would be overwritten" in refusal(
        "generate", f"{flags} --input {tmp_path}/*.jsonl --output {tmp_path}/in.jsonl"
    )


def test_mistakes_are_named(references):
    flags = f"--load {references.folder('untied')}"
    assert "--prompt TEXT or --input" in refusal("generate", flags)
    assert "--tokenizer" in refusal("generate", f"{flags} --prompt a")
    assert "does not sample" in refusal("generate", f"{flags} --prompt a --num-beams 2 --top-k 3")
