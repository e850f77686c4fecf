"""Megatron-LM's checkpoints, with files and logits from megatron-core itself."""

import json
import pickle
import re
from pathlib import Path

import pytest
import tokenizers
import torch

from megatron_lite.checkpoint.loading import open_model
from megatron_lite.checkpoint.megatron.pickles import StridedTensor
from megatron_lite.checkpoint.megatron.reader import GivenArchitecture
from megatron_lite.checkpoint.run_folder import saved_steps
from megatron_lite.generation.transformers_check import logits
from megatron_lite.utils.errors import UserError
from tests.checkpoint.megatron.files import CASES, PADDED, TOKENS, VOCABULARY
from tests.commands import column, pretrain, refusal, run
from tests.tuning import finetune, write

FORMATS = ("torch", "torch_dist")
STEP = "iter_0000007"
TRAIN = "--device cpu --mock-data --seq-length 8 --global-batch-size 2 --log-interval 1 --eval-iters 0 --lr 1e-2"
SIZES = "--num-layers 4 --hidden-size 16 --num-attention-heads 4 --kv-channels 8 --ffn-hidden-size 24"
SIZES += f" --vocab-size {VOCABULARY}"
GPT_FLAGS = (
    f"{SIZES} --normalization layernorm --no-gated-linear-unit --activation-func gelu_new --qkv-bias --mlp-bias "
    "--attention-output-bias --position-embedding-type learned_absolute --max-position-embeddings 16 --tie-embeddings"
)


def assert_megatrons_logits(folder, case):
    expected = torch.load(case / "logits.pt")
    with torch.no_grad():
        ours = logits(open_model(str(folder)), TOKENS)
    assert ours.shape == expected.shape
    assert (ours - expected).abs().max() < 1e-5 * expected.abs().max()


def rewrite(folder, change, **options):
    """Applies a change to the content of each file that has the args."""
    for file in [*folder.rglob("model_optim_rng.pt"), *folder.rglob("common.pt")]:
        change(content := torch.load(file, weights_only=False))
        torch.save(content, file, **options)


def with_args(**values):
    return lambda content: vars(content["args"]).update(values)


def models_in(content):
    return [key for key in content if key.startswith("model")]


def renamed(state, renames):
    for pattern, replacement in renames.items():
        state = {re.sub(pattern, replacement, key): value for key, value in state.items()}
    return state


def converted(folder, flags=""):
    run("convert", f"--load {folder} --save {folder}-native --to native {flags}")
    return Path(f"{folder}-native")


@pytest.mark.parametrize("kind", FORMATS)
@pytest.mark.parametrize("case", CASES)
def test_the_logits_are_megatrons(cases, case, kind):
    assert_megatrons_logits(cases / case / kind, cases / case)


@pytest.mark.parametrize(
    "case, family", [("llama", "llama"), ("mixtral", "mixtral"), ("exact-gelu", "gpt2"), ("deepseek", "deepseek_v3")]
)
def test_an_export_runs_in_transformers(cases, tmp_path, case, family):
    run("convert", f"--load {cases}/{case}/torch_dist --save {tmp_path}/hf --to hf --verify")
    assert json.loads((tmp_path / "hf/config.json").read_text())["model_type"] == family
    assert_megatrons_logits(tmp_path / "hf", cases / case)


@pytest.mark.parametrize("case", ["gpt", "deepseek"])
def test_transformer_engines_names(cases, copy_of, case):
    renames = {r"local_experts\.(\d+)\.(linear_fc\d\.weight)": r"\2\1"}
    if case == "gpt":
        renames[r"input_layernorm\."] = "self_attention.linear_qkv.layer_norm_"
        renames[r"pre_mlp_layernorm\."] = "mlp.linear_fc1.layer_norm_"
    renames[r"\.(q|kv)_layernorm\."] = r".linear_\1_up_proj.layer_norm_"
    folder = copy_of(case)
    ranks = [torch.load(file, weights_only=False) for file in sorted(folder.rglob("mp_rank_0?_00[01]/*.pt"))]

    def change(content):
        for key in models_in(content):
            for name in [name for name in content[key] if name.endswith("down_proj.weight")]:  # it replicates these
                content[key][name] = torch.cat([rank[key][name] for rank in ranks])
            content[key] = renamed(content[key], renames)
            content[key]["decoder.final_layernorm._extra_state"] = torch.zeros(0, dtype=torch.uint8)

    rewrite(folder, change)
    assert_megatrons_logits(folder, cases / case)


LEGACY = {
    r"decoder\.": "",
    "linear_qkv": "query_key_value",
    "linear_proj": "dense",
    "linear_fc1": "dense_h_to_4h",
    "linear_fc2": "dense_4h_to_h",
    "pre_mlp_layernorm": "post_attention_layernorm",
}


def as_legacy(state, version, is_tied):
    """Nests and names a chunk's tensors as megatron.legacy.model.GPTModel did."""
    state = renamed({key: value for key, value in state.items() if "_extra_state" not in key}, LEGACY)
    model = {"language_model": (inner := {"embedding": {}})}
    for table in ("word_embeddings", "position_embeddings"):
        if f"embedding.{table}.weight" in state:
            inner["embedding"][table] = {"weight": state.pop(f"embedding.{table}.weight")}
    if (head := state.pop("output_layer.weight", None)) is not None:
        (model if is_tied else inner)["word_embeddings_for_head" if is_tied else "output_layer"] = {"weight": head}
    if version:
        inner["encoder"] = renamed(state, {"_layernorm": "_norm"})
        return model
    for key in [key for key in state if "query_key_value" in key]:  # all queries, then all keys, then all values
        state[key] = state[key].unflatten(0, (-1, 3, 8)).transpose(0, 1).flatten(0, 2)
    inner["transformer"] = renamed(state, {"self_attention": "attention"})
    return model


@pytest.mark.parametrize("case, version", [("gpt", 3), ("llama", 3), ("gpt", 0)])
def test_legacy_models(cases, copy_of, case, version):
    def change(content):
        content.update({key: as_legacy(content[key], version, case == "gpt") for key in models_in(content)})
        if not version:
            del content["checkpoint_version"]

    rewrite(folder := copy_of(case), change, _use_new_zipfile_serialization=bool(version))
    assert_megatrons_logits(folder, cases / case)
    rewrite(folder, lambda content: content.update(checkpoint_version=1.0))
    with pytest.raises(UserError, match="checkpoint_version 1"):
        open_model(str(folder))


def test_megatron_deepspeeds_gpt(cases, tmp_path):
    (step := tmp_path / "old/global_step3").mkdir(parents=True)
    for file in (cases / "gpt/torch").rglob("*.pt"):
        content, (tp, pp) = torch.load(file, weights_only=False), map(int, file.parent.name.split("_")[2:])
        for virtual in range(2):
            state = {key: value for key, value in content[f"model{virtual}"].items() if "_extra_state" not in key}
            state = renamed(state, LEGACY)
            for number, prefix in ((1, "embedding."), (3 + 2 * virtual + pp, "layers.0."), (8, "final_layernorm.")):
                if own := {key.removeprefix(prefix): value for key, value in state.items() if key.startswith(prefix)}:
                    torch.save(own, step / f"layer_{number:02}-model_{tp:02}-model_states.pt")
    assert_megatrons_logits(converted(step.parent, GPT_FLAGS), cases / "gpt")


@pytest.mark.parametrize("kind", FORMATS)
def test_without_args_the_flags_give_the_architecture(cases, copy_of, kind):
    for case in ("gpt", "llama"):
        rewrite(folder := copy_of(case, kind), lambda content: content.pop("args"))
        flags = f"--load {folder} --save {folder}-no --to native"
        assert "record neither the architecture" in refusal("convert", flags)
        if case == "gpt":
            assert_megatrons_logits(converted(folder, GPT_FLAGS), cases / case)
            assert "has no place in the model that the flags give" in refusal("convert", f"{flags} {SIZES}")
    flags += f" {SIZES} --num-query-groups 2"
    assert "has an output layer of its own" in refusal("convert", f"{flags} --tie-embeddings")
    assert "but the flags give" in refusal("convert", f"{flags} --ffn-hidden-size 12")


def test_without_args_expert_ranks_are_told_from_stages(cases, copy_of):
    rewrite(folder := copy_of("experts-split"), lambda content: content.pop("args"))
    flags = f"{SIZES} --num-layers 2 --num-query-groups 2 --num-experts 4 --moe-ffn-hidden-size 12"
    assert_megatrons_logits(converted(folder, f"{flags} --moe-router-pre-softmax"), cases / "experts-split")


def test_the_step_that_is_opened(cases, copy_of, tmp_path):
    folder = copy_of("llama", "torch_dist")
    tracker = folder / "latest_checkpointed_iteration.txt"
    (folder / "iter_0000009").mkdir()
    assert open_model(str(folder)).folder == open_model(str(folder / STEP)).folder == folder / STEP
    tracker.write_text("8\n")
    with pytest.raises(UserError, match="names the step '8'"):
        open_model(str(folder))
    tracker.unlink()
    with pytest.raises(UserError, match="iter_0000009 holds none"):
        open_model(str(folder))
    tracker.write_text("release")
    (folder / STEP).rename(folder / "release")
    assert_megatrons_logits(folder, cases / "llama")
    (tmp_path / "nemo").mkdir()
    (folder / "release").rename(tmp_path / "nemo/weights")
    assert_megatrons_logits(tmp_path / "nemo", cases / "llama")


def test_args_inside_the_index_as_newer_releases_write_them(cases, copy_of):
    from torch.distributed.checkpoint.filesystem import _StorageInfo
    from torch.distributed.checkpoint.metadata import BytesStorageMetadata, MetadataIndex

    step, key = copy_of("llama", "torch_dist") / STEP, "common_state/shard_0_1"
    with (step / "__0_0.distcp").open("ab") as file:
        start = file.tell()
        torch.save([torch.load(step / "common.pt", weights_only=False)], file)
        place = _StorageInfo("__0_0.distcp", start, file.tell() - start)
    metadata = pickle.loads((step / ".metadata").read_bytes())
    metadata.state_dict_metadata[key], metadata.storage_data[MetadataIndex(key)] = BytesStorageMetadata(), place
    (step / ".metadata").write_bytes(pickle.dumps(metadata))
    (step / "common.pt").unlink()
    assert_megatrons_logits(step, cases / "llama")


def test_the_true_vocabulary(copy_of):
    folder = copy_of("llama")

    def size(options=None, tokenizer=None):
        stored = open_model(str(folder), architecture=GivenArchitecture(options or {}, tokenizer_size=tokenizer))
        assert stored.weights.read("lm_head.weight").shape[0] == stored.record.config["vocab_size"]
        return stored.record.config["vocab_size"]

    assert [size(), size(tokenizer=40), size(tokenizer=55), size({"vocab_size": 60})] == [
        VOCABULARY,
        VOCABULARY,
        55,
        60,
    ]
    with pytest.raises(UserError, match="has only 64 rows"):
        size(tokenizer=65)
    rewrite(folder, with_args(tokenizer_type="NullTokenizer"))
    assert size() == VOCABULARY + 1
    for unrecorded in (None, 7):  # no padding makes 64 of 7
        rewrite(folder, with_args(vocab_size=unrecorded))
        assert [size(), size(tokenizer=40)] == [PADDED, 40]


def test_a_vocabulary_beyond_the_padding_gets_new_rows(copy_of, tmp_path):
    run("convert", f"--load {copy_of('llama')} --vocab-size {PADDED + 2} --save {tmp_path}/grown --to native")
    head = open_model(f"{tmp_path}/grown").weights.read("lm_head.weight")
    torch.testing.assert_close(head[PADDED:], head[:PADDED].mean(0).expand(2, -1))


def test_half_precision_and_prediction_layers(copy_of):
    def change(content):
        tensors = {key: value for key, value in content["model"].items() if value is not None}
        content["model"] = {key: torch.nn.Parameter(value.bfloat16()) for key, value in tensors.items()}
        content["model"]["mtp.layers.0.enorm.weight"] = torch.ones(16)

    folder = copy_of("llama")
    exact = {name: open_model(str(folder)).weights.read(name) for name in open_model(str(folder)).weights.tensors}
    rewrite(folder, change)
    stored = open_model(str(folder))
    assert stored.record.dtype == "bf16" and any("multi-token prediction" in notice for notice in stored.notices)
    assert all(torch.equal(stored.weights.read(name), tensor.bfloat16().float()) for name, tensor in exact.items())


@pytest.mark.parametrize("kind", FORMATS)
def test_a_slice_reads_only_its_rows(cases, kind, monkeypatch):
    read, sizes = StridedTensor.read, []
    monkeypatch.setattr(StridedTensor, "read", lambda self, box: sizes.append(box.numel) or read(self, box))
    weights = open_model(str(cases / "llama" / kind)).weights
    assert sum(sizes) <= 16  # a row, for the precision
    sizes.clear()
    weights.read("model.layers.3.mlp.up_proj.weight", range(2, 5))
    assert sizes == [3 * 16]


def test_a_run_in_megatrons_folder_starts_from_its_weights_and_resumes_from_ours(cases, copy_of, tmp_path, capfd):
    folder = copy_of("llama", "torch_dist")
    before = {file: file.read_bytes() for file in folder.rglob("*") if file.is_file()}
    flags = f"{TRAIN} --train-iters 4 --save-interval 1 --save-total-limit 1"
    expected = pretrain(f"{flags} --load {converted(copy_of('llama'))} --save {tmp_path}/ours", tmp_path / "expected")
    split = pretrain(f"{TRAIN} --train-iters 1 --load {folder} --tp 3", tmp_path / "split")
    assert split[0]["loss"] == pytest.approx(expected[0]["loss"], rel=1e-5)
    capfd.readouterr()
    flags += f" --load {folder} --save {folder}"
    pretrain(f"{flags} --exit-interval 2", tmp_path / "metrics")
    assert "not Megatron's optimizer state or iteration" in capfd.readouterr().out
    rows = pretrain(flags, tmp_path / "metrics")
    assert column(rows, "step") == [1, 2, 3, 4] and saved_steps(folder) == [4]
    assert column(rows, "loss") == pytest.approx(column(expected, "loss"), rel=1e-5)
    assert {file: file.read_bytes() for file in before} == before


def test_adapters_find_their_model_again_with_the_vocabulary_that_a_tokenizer_gave_it(copy_of, tmp_path):
    rewrite(folder := copy_of("llama", "torch_dist"), with_args(vocab_size=None))
    vocabulary = {word: number for number, word in enumerate(["</s>", "<unk>", *"abcdefgh"])}
    tokenizer = tokenizers.Tokenizer(tokenizers.models.WordLevel(vocabulary, "<unk>"))
    tokenizer.add_special_tokens(["</s>"])
    tokenizer.save(str(tmp_path / "tokenizer.json"))
    data = write(tmp_path / "in.jsonl", [{"source": "a", "target": "b"}] * 4)
    flags = f"--load {folder} --tokenizer {tmp_path}/tokenizer.json --train-data {data} --lora-rank 2 --train-iters 1"
    finetune(f"{flags} --save {tmp_path}/run", tmp_path / "metrics")
    assert open_model(str(converted(tmp_path / "run"))).weights.read("lm_head.weight").shape == (10, 16)


def test_megatron_deepspeeds_args_and_its_files_without_a_pipeline(copy_of, cases, tmp_path):
    def rename(content):
        args = vars(content["args"])
        args |= {"rope_theta": args.pop("rotary_base"), "num_key_value_heads": args.pop("num_query_groups")}
        args |= {"num_experts": [1], "group_query_attention": None}

    rewrite(folder := copy_of("llama"), rename)
    assert_megatrons_logits(folder, cases / "llama")
    (step := tmp_path / "run/global_step5").mkdir(parents=True)
    (step / "mp_rank_00_model_states.pt").touch()
    with pytest.raises(UserError, match="--no-pipeline-parallel"):
        open_model(str(step.parent))
