"""The published GPT-2, and what only learned positions have."""

import pytest
import torch

from megatron_lite.config.data import DataConfig
from megatron_lite.data.pretrain.splits import open_datasets
from tests.commands import pretrain, refusal, run
from tests.ranks import train_on_ranks
from tests.reference import load_model, mean_loss
from tests.tuning import with_tokenizer


@pytest.mark.parametrize("name", ["distilbert/distilgpt2", "openai-community/gpt2"])
def test_the_published_model_trains_from_transformers_first_loss(name, tmp_path):
    """Its dropout is turned off by the two flags that a Megatron script has."""
    flags = f"--load {name} --device cpu --mock-data --seq-length 16 --global-batch-size 2 --eval-iters 0 --tp 2 --pp 2"
    rows = pretrain(
        f"{flags} --hidden-dropout 0 --attention-dropout 0 --train-iters 1 --log-interval 1", tmp_path / "m"
    )
    model = load_model(name)
    loss = mean_loss(model, open_datasets(DataConfig(mock_data=True), 16, 50257, 1234).train.batch(range(2)))
    loss.backward()
    norm = torch.nn.utils.get_total_norm([parameter.grad for parameter in model.parameters()])
    assert rows[0]["loss"] == pytest.approx(loss.item(), rel=1e-5)
    assert rows[0]["grad_norm"] == pytest.approx(norm.item(), rel=1e-3)


def test_the_embeddings_dropout_does_not_follow_the_layout(references):
    flags = f"--load {references.folder('gpt2')} --embedding-dropout 0.3"
    alone = train_on_ranks(f"{flags} --micro-batch-size 12", steps=1)
    assert alone.losses != pytest.approx(references.train("gpt2", steps=2).losses[:1], rel=1e-3)
    train_on_ranks(f"{flags} --tp 2 --cp 2 --micro-batch-size 5", steps=1).assert_close(alone)


def test_positions_that_were_never_learned_are_refused(references, tmp_path):
    folder = references.folder("gpt2")
    flags = f"--load {folder} --device cpu --mock-data --train-iters 1"
    assert "whose positions are learned" in refusal("pretrain-llama", f"{flags} --seq-length 65")
    assert "has learned 64 positions" in refusal("pretrain-llama", f"{flags} --max-position-embeddings 80")
    prompt = f"--load {with_tokenizer(folder, tmp_path / 'model')} --device cpu --prompt w5"
    assert "learned only 64 positions" in refusal("generate", f"{prompt} --max-target-length 70")
    run("generate", f"{prompt} --max-target-length 3")
