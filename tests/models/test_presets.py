"""Full-size presets are the published models, and the page on the families is the registry's."""

import pytest
import torch
import transformers

from megatron_lite.checkpoint.loading import open_model
from megatron_lite.config.data import DataConfig
from megatron_lite.config.decoder import DecoderConfig
from megatron_lite.data.pretrain.splits import open_datasets
from megatron_lite.generation.transformers_check import logits
from megatron_lite.models.registry import presets
from megatron_lite.utils.errors import UserError
from tests.commands import pretrain, run
from tests.reference import load_model, mean_loss
from tools.write_family_reference import PAGE, family_reference, parameter_count

# In billions, to as many digits as their makers or their files give.
PUBLISHED = {
    **{"llama3-8b": "8.03", "mistral-7b": "7.24", "ministral-8b": "8.02", "qwen3-8b": "8.19"},
    **{"gemma2-2b": "2.61", "gemma2-9b": "9.24", "gemma2-27b": "27.2"},
    **{"gemma3-1b": "1.00", "gemma3-4b": "3.88", "gemma3-12b": "11.8", "gemma3-27b": "27.0"},
    **{"olmo2-7b": "7.30", "olmo2-13b": "13.7", "olmo3-7b": "7.3", "olmo3-32b": "32.2"},
    **{"phi3-mini": "3.82", "phi4": "14.7", "smollm3-3b": "3.08", "granite3.3-8b": "8.17"},
    **{"gpt2-124m": "0.124", "gpt2-xl": "1.558", "gpt3-175b": "174.6", "pythia-6.9b": "6.857", "gpt-neox-20b": "20.6"},
    **{"deepseek-v2-lite": "15.7", "deepseek-v2": "236", "deepseek-v3": "671"},
    **{"gpt-oss-20b": "20.91", "gpt-oss-120b": "116.83"},
    # Without the vision tower and the heads for multi-token prediction.
    **{"qwen3-next-80b-a3b": "79.674391296", "qwen3.5-9b": "8.953803264", "qwen3.5-35b-a3b": "34.660610688"},
}
# In billions, with how far off that may be. GLM's count the embeddings and multi-token prediction differently.
ROUGHLY = {"kimi-k2": (1000, 0.05), "glm-4.5-air": (106, 0.01), "glm-4.5": (355, 0.01)}


@pytest.mark.parametrize("name", [*PUBLISHED, *ROUGHLY])
def test_a_preset_has_the_published_size_and_exports_as_its_family(name):
    family, options = presets()[name]
    count = parameter_count(name)
    if name in ROUGHLY:
        assert count / 1e9 == pytest.approx(*ROUGHLY[name])
    else:
        assert f"{count / 1e9:.{len(PUBLISHED[name].partition('.')[2])}f}" == PUBLISHED[name]
    stored = family.write_config(family.model.config_class.from_values(options))
    with torch.device("meta"):
        model = transformers.AutoModelForCausalLM.from_config(transformers.AutoConfig.for_model(**stored))
    assert (type(model).__name__, model.num_parameters()) == (family.transformers_class, count)


def test_the_page_is_the_registrys():
    assert PAGE.read_text() == family_reference(), "run python tools/write_family_reference.py"


def test_a_preset_with_fewer_layers_keeps_its_first_ones():
    def first(name, count):
        given = {"num_layers": count}
        return DecoderConfig.from_values(DecoderConfig.fitted_preset(presets()[name][1], given) | given)

    assert first("gemma3-4b", 7).full_attention_layers == (5,)
    assert first("deepseek-v3", 5).expert_layers == (3, 4)
    assert first("qwen3.5-9b", 4).linear_attention_layers == (0, 1, 2)
    with pytest.raises(UserError, match="--no-rope-layers are for 36 layers"):
        first("smollm3-3b", 40)


@pytest.mark.parametrize(
    ("flags", "family"),
    [
        ("--model smollm3-3b", "smollm3"),  # whose default padding token lies beyond this vocabulary
        ("--model phi4", "phi3"),
        ("--model llama3-8b --apply-layernorm-1p", "llama"),
        ("--model gpt2-124m --apply-layernorm-1p --num-key-value-heads 4", "gpt2"),
    ],
)
def test_a_model_trained_from_a_preset_is_exported(flags, family, tmp_path):
    sizes = "--num-layers 4 --hidden-size 16 --num-attention-heads 4 --num-key-value-heads 2 --ffn-hidden-size 8"
    job = "--vocab-size 50 --device cpu --mock-data --seq-length 8 --train-iters 1 --eval-iters 0 --lr 0.1"
    pretrain(f"{sizes} {flags} {job} --save {tmp_path}/run")
    run("convert", f"--load {tmp_path}/run --save {tmp_path}/hf --to hf")
    model, tokens = load_model(tmp_path / "hf"), torch.arange(12)[None]
    assert model.config.model_type == family
    torch.testing.assert_close(logits(open_model(f"{tmp_path}/run"), tokens), model(tokens).logits[0])


def test_a_shortened_preset_resumes_with_its_own_command(tmp_path, capsys):
    sizes = "--num-layers 2 --hidden-size 16 --num-attention-heads 2 --num-key-value-heads 2 --ffn-hidden-size 8"
    experts = "--num-experts 8 --moe-ffn-hidden-size 8 --moe-shared-expert-intermediate-size 8 --rope-scaling-factor 4"
    job = f"--vocab-size 50 --device cpu --mock-data --seq-length 8 --eval-iters 0 --save {tmp_path}/run"
    for _ in range(2):
        pretrain(f"--model deepseek-v2-lite {sizes} {experts} {job} --train-iters 2 --exit-interval 1")
    printed = capsys.readouterr().out
    assert "resuming from" in printed and "--softmax-scale stays" in printed


def test_long_rope_takes_its_long_factors_for_long_samples(references, tmp_path):
    flags = f"--load {references.folder('phi3')} --device cpu --mock-data --global-batch-size 2 --eval-iters 0"
    (row,) = pretrain(f"{flags} --seq-length 70 --cp 2 --train-iters 1 --log-interval 1", tmp_path / "metrics")
    batch = open_datasets(DataConfig(mock_data=True), 70, 101, 1234).train.batch(range(2))
    assert row["loss"] == pytest.approx(mean_loss(load_model(references.folder("phi3")), batch).item(), rel=1e-5)
