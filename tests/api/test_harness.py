"""The model class against lm-evaluation-harness's own for transformers, on tasks in local files."""

import functools
import json
import os
import random
import shutil
import socket
import subprocess
import sys
import tomllib

import pytest
import tokenizers
import yaml

from megatron_lite import UserError
from megatron_lite.generation.generator import Generator
from tests.checkpoint.test_settings import update
from tests.commands import ROOT, finish, refusal, run
from tests.tuning import WORDS, with_tokenizer, write

lm_eval = pytest.importorskip("lm_eval")  # a GPU machine may lack it
from lm_eval.api.instance import Instance  # noqa: E402
from lm_eval.models.huggingface import HFLM  # noqa: E402
from lm_eval.tasks import TaskManager  # noqa: E402

from megatron_lite.harness import MegatronLiteLM  # noqa: E402

MAX_LENGTH = 16  # so that long contexts are cut, and long texts roll
STOPS = [f"w{number} " for number in range(0, 90, 4)]
TASKS = {
    "choice": {
        "output_type": "multiple_choice",
        "doc_to_choice": "choices",
        "doc_to_target": 0,
        "metric_list": [{"metric": "acc"}],
    },
    "rolling": {
        "output_type": "loglikelihood_rolling",
        "doc_to_target": "{{text}} {{text}}",
        "metric_list": [{"metric": "word_perplexity"}],
    },
    "answer": {
        "output_type": "generate_until",
        "doc_to_target": "{{choices[0]}}",
        "generation_kwargs": {"until": STOPS, "max_gen_toks": 6, "do_sample": False},
        "metric_list": [{"metric": "exact_match"}],
    },
}


@pytest.fixture(scope="module")
def tasks(tmp_path_factory):
    folder, draw = tmp_path_factory.mktemp("tasks"), random.Random(0)

    def words(count):
        return " ".join(draw.choices(WORDS, k=count))

    rows = [{"text": words(count), "choices": [*map(words, (1, 1, 3, 5))]} for count in (1, 20, 7, 3, 12, 2, 9)]
    files = {"data_files": {"test": str(write(folder / "rows.jsonl", rows))}, "cache_dir": str(folder / "cache")}
    for name, task in TASKS.items():
        common = {"dataset_path": "json", "dataset_kwargs": files, "test_split": "test", "doc_to_text": "{{text}}"}
        (folder / f"{name}.yaml").write_text(yaml.safe_dump({"task": name, **common, **task}))
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("datasets.config.HF_HUB_OFFLINE", True)  # or it reports each use of its JSON reader
        patch.setenv("HF_HUB_OFFLINE", "1")
        patch.setattr("torch.utils.collect_env.get_pretty_env_info", str)  # which runs pip, for seconds
        yield folder


@pytest.fixture(scope="module")
def models(references, tmp_path_factory):
    """Gives a model's native checkpoint and its export. A causal model's tokenizer adds BOS."""

    @functools.cache
    def convert(name):
        root = tmp_path_factory.mktemp("model")
        file = with_tokenizer(references.folder(name), root / "source") / "tokenizer.json"
        if name != "t5":
            tokenizer = tokenizers.Tokenizer.from_file(str(file))
            tokenizer.post_processor = tokenizers.processors.TemplateProcessing("<s> $A", special_tokens=[("<s>", 2)])
            tokenizer.save(str(file))
        run("convert", f"--load {root}/source --save {root}/native --to native")
        run("convert", f"--load {root}/native --save {root}/hf --to hf")
        return root / "native", root / "hf"

    return convert


def generate_t5(generate, max_length, use_cache, **options):
    """HFLM lets the answer have the prompt's length too, and transformers' cache has no room for a deeper decoder."""
    return generate(max_new_tokens=max_length - options["input_ids"].shape[1], use_cache=False, **options)


def reference(folder):
    model = HFLM(str(folder), device="cpu", dtype="float32", max_length=MAX_LENGTH)
    model.get_model_info = dict  # it would ask the hub
    model.model.set_experts_implementation("eager")  # its grouped matmul refuses these widths
    if model.backend == "seq2seq":
        model.model.generate = functools.partial(generate_t5, model.model.generate)
    return model


def evaluate(model, tasks, **options):
    manager = TaskManager(include_path=tasks, include_defaults=False)
    return lm_eval.simple_evaluate(model, tasks=list(TASKS), task_manager=manager, bootstrap_iters=0, **options)


def responses(results):
    """Every answer of the model, with the numbers apart from the rest."""
    answers = [each[0] for name in TASKS for sample in results["samples"][name] for each in sample["resps"]]
    flat = [part for each in answers for part in (each if isinstance(each, list | tuple) else [each])]
    return [each for each in flat if isinstance(each, float)], [each for each in flat if not isinstance(each, float)]


def assert_same_responses(ours, theirs):
    assert responses(ours)[0] == pytest.approx(responses(theirs)[0], rel=1e-5, abs=1e-5)
    assert responses(ours)[1] == responses(theirs)[1]


def requests(*arguments):
    return [Instance("loglikelihood", {}, each, number) for number, each in enumerate(arguments)]


@pytest.mark.parametrize(
    ("model", "flags"),
    [
        pytest.param("untied", "batch_size=3", marks=pytest.mark.quick),
        ("tied", "tp=2,pp=2,batch_size=2"),
        ("qwen2 moe", "cp=2,dp=2,ep=2,zero_stage=3,batch_size=5"),
        ("t5", "tp=2,batch_size=4"),  # HFLM would tie the head of an untied one
        pytest.param("untied", "device=cuda,fp32=true,tp=2,share_gpus=true", marks=pytest.mark.gpu),
    ],
)
def test_every_response_equals_that_for_the_export(models, tasks, model, flags):
    native, export = models(model)
    ours = evaluate("megatron_lite", tasks, model_args=f"load={native},device=cpu,max_length={MAX_LENGTH},{flags}")
    assert_same_responses(ours, evaluate(reference(export), tasks))


def test_the_command_scores_chats_with_examples(models, tasks, tmp_path, capsys):
    native, export = models("untied")
    flags = f"--load {native} --device cpu --max-length 60 --include-path {tasks} --output {tmp_path}/out.json"
    flags += " --apply-chat-template --num-fewshot 1 --system-instruction w5 --log-samples"
    run("score", f"{flags} --tasks choice,rolling answer")
    assert "word_perplexity" in capsys.readouterr().out
    theirs = reference(export)
    theirs._max_length = 60
    results = json.loads((tmp_path / "out.json").read_text())
    assert_same_responses(
        results, evaluate(theirs, tasks, apply_chat_template=True, num_fewshot=1, system_instruction="w5")
    )
    assert results["config"]["model_folder"] == str(native)


@pytest.mark.parametrize("content", ["{{ message.content }}", "{{ message.content | trim }}"])
def test_a_last_message_is_continued(models, content):
    native, export = models("untied")
    template = "{% for message in messages %}<{{ message.role }}>" + content + "</s>{% endfor %}"
    ours, theirs = MegatronLiteLM(native, device="cpu", chat_template=template), reference(export)
    theirs.tokenizer.chat_template = template
    chat = [{"role": "user", "content": "w1"}, {"role": "assistant", "content": "s "}]
    assert ours.apply_chat_template(chat, False) == theirs.apply_chat_template(chat, False)


def test_greedy_continuations_empty_texts_beams_and_samples(models):
    native, export = models("untied")
    ours, theirs = MegatronLiteLM(native, device="cpu", max_length=MAX_LENGTH), reference(export)
    (greedy,) = theirs.generate_until(requests(("w1 w2", {"max_gen_toks": 3})))
    pairs = requests(("w1 w2", f" {greedy}"), ("w1 w2", f" {greedy} w0"), ("", "w3 w4"), ("w1 ", "w2"))
    scores, flags = zip(*ours.loglikelihood(pairs), strict=True)
    their_scores, their_flags = zip(*theirs.loglikelihood(pairs), strict=True)
    assert scores == pytest.approx(their_scores, rel=1e-5) and flags == their_flags and flags[:2] == (True, False)
    assert ours.loglikelihood_rolling([]) == ours.generate_until([]) == []
    assert ours.loglikelihood(requests(("w1", ""))) == [(0.0, True)]
    mixed = requests(("w7", {"max_gen_toks": 5, "num_beams": 3}), ("w7", {"max_new_tokens": 2, "top_p": 0.5}))
    assert ours.generate_until(mixed) == theirs.generate_until(mixed)
    repeats = requests(*[("w7", {"max_gen_toks": 5, "do_sample": True, "temperature": 1.0, "top_k": 0})] * 3)
    samples = ours.generate_until(repeats)
    assert len(set(samples)) == 3
    assert samples == MegatronLiteLM(native, device="cpu", batch_size=1).generate_until(repeats)


def test_a_t5_reads_as_many_tokens_as_its_tokenizer_says(models, tmp_path):
    folder = shutil.copytree(models("t5")[1], tmp_path / "model")
    for length in (12, int(1e30)):  # the second is how transformers writes that there is no limit
        update(folder / "tokenizer_config.json", model_max_length=length)
        assert MegatronLiteLM(folder, device="cpu").max_length == HFLM(str(folder), device="cpu").max_length


def test_the_published_t5_answers_without_a_space_before_punctuation():
    name, prompt = "google-t5/t5-small", "summarize: The ferry was late , and the man said it is n't his fault ."
    asked = requests((f"{prompt} He left .", {"max_gen_toks": 20}))
    expected = HFLM(name, device="cpu", dtype="float32").generate_until(asked)
    assert MegatronLiteLM(name, device="cpu").generate_until(asked) == expected == ["ferry was late."]


def test_generation_ends_at_a_stop_text_of_several_tokens(models, monkeypatch):
    ours, steps, step = MegatronLiteLM(models("untied")[0], device="cpu"), [], Generator._step
    words = ours.generate_until(requests(("w1 w2", {"max_gen_toks": 9})))[0].split()
    monkeypatch.setattr(Generator, "_step", lambda *arguments: steps.append(step(*arguments)))
    options = {"max_gen_toks": 9, "until": f" {words[1]} {words[2]}"}
    assert ours.generate_until(requests(("w1 w2", options))) == words[:1] and len(steps) == 3


def test_under_a_launcher_one_rank_reports(models, tasks, tmp_path):
    native, export = models("tied")
    flags = f"--load {native} --device cpu --tp 2 --max-length {MAX_LENGTH} --tasks {' '.join(TASKS)}"
    flags += f" --include-path {tasks} --output {tmp_path}/out.json --log-samples"
    with socket.create_server(("127.0.0.1", 0)) as free:
        world = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(free.getsockname()[1]), "WORLD_SIZE": "2"}
    command, options = [sys.executable, "tools/score.py", *flags.split()], {"stdout": subprocess.PIPE, "text": True}
    world["PYTHONIOENCODING"] = "ascii"  # as in a batch job's locale; the harness's table has arrows
    ranks = [  # as under srun, rank 0 holds the store, which must serve a launch for each kind of request
        subprocess.Popen(
            command, cwd=ROOT, env=os.environ | world | {"RANK": rank, "GLOO_SOCKET_IFNAME": "lo"}, **options
        )
        for rank in "01"
    ]
    printed = "".join(map(finish, ranks))
    assert [rank.returncode for rank in ranks] == [0, 0]
    assert printed.count("word_perplexity") == 1
    assert_same_responses(json.loads((tmp_path / "out.json").read_text()), evaluate(reference(export), tasks))


def test_mistakes_are_named(models, tasks, tmp_path, monkeypatch):
    native = models("untied")[0]
    ours = MegatronLiteLM(pretrained=native, device="cpu", max_length=4)
    for call, arguments, message in [
        (ours.generate_until, ("w1", {"max_gen_toks": 2, "repetition_penalty": 1.2}), "repetition_penalty"),
        (ours.generate_until, ("w1", {}), "no room"),
        (ours.loglikelihood, ("w1", " w1" * 5), "has 5 tokens"),
    ]:
        with pytest.raises(UserError, match=message):
            call(requests(arguments))
    with pytest.raises(UserError, match="--tp 7 is more"):
        MegatronLiteLM(native, device="cpu", tp=7)
    flags = f"--load {native} --device cpu --tasks choice"
    assert "is no folder" in refusal("score", f"{flags} --include-path {tasks}/missing")
    assert "needs --output" in refusal("score", f"{flags} --log-samples")
    assert "Cannot write" in refusal("score", f"{flags} --include-path {tasks} --output {tasks}")
    (tmp_path / "choice.yaml").write_text((tasks / "choice.yaml").read_text().replace("{{text}}", "{{txet}}"))
    assert "'txet' is undefined" in refusal("score", f"{flags} --include-path {tmp_path}")
    task = yaml.safe_load((tasks / "choice.yaml").read_text())
    (tmp_path / "cut.jsonl").write_text('{"text": "w1"}\n{"text": ')
    cut_file = {**task["dataset_kwargs"], "data_files": {"test": str(tmp_path / "cut.jsonl")}}
    for change in ({"test_split": "tset"}, {"dataset_kwargs": cut_file}):
        (tmp_path / "choice.yaml").write_text(yaml.safe_dump(task | change))
        assert "cannot run these" in refusal("score", f"{flags} --include-path {tmp_path} --output {tmp_path}/scores")
    assert not (tmp_path / "scores").exists()
    (tmp_path / "choice.yaml").write_text(yaml.safe_dump(task | {"doc_to_text": None}))
    assert "in doc_to_text" in refusal("score", f"{flags} --include-path {tmp_path}")
    (tmp_path / "choice.yaml").write_text(yaml.safe_dump(task | {"dataset_kwargs": cut_file}))
    (tmp_path / "cut.jsonl").write_text("")
    assert "data file is empty" in refusal("score", f"{flags} --include-path {tmp_path}")
    (tmp_path / "choice.yaml").write_text("task: choice\n\ttest_split: test")
    assert f"task file {tmp_path}/choice.yaml" in refusal("score", f"{flags} --include-path {tmp_path}")
    with pytest.raises(UserError, match="leaves no layer"):
        MegatronLiteLM(
            native, device="cpu", fp8_format="e4m3", first_last_layers_bf16=True, num_layers_at_end_in_bf16=9
        )
    monkeypatch.setitem(sys.modules, "lm_eval", None)
    assert "megatron_lite[lm-eval]" in refusal("score", flags)


def test_only_its_own_module_imports_the_harness():
    code = "import sys, megatron_lite.public, megatron_lite.cli.score; assert 'lm_eval' not in sys.modules"
    subprocess.run([sys.executable, "-c", code], cwd=ROOT, check=True)
    plugins = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["entry-points"]["lm_eval.models"]
    module, name = plugins["megatron_lite"].split(":")
    assert getattr(sys.modules[module], name) is lm_eval.api.registry.get_model("megatron_lite")
