"""Each way to extend the library, used as a program outside it would: through the public names alone."""

from collections import Counter
from typing import ClassVar

import pytest
import torch
import torch.nn.functional as F
import transformers
from torch.utils.data import Dataset, IterableDataset

import megatron_lite as ml

LENGTH, BATCH = 13, 4
SGD = {"optimizer": "sgd", "lr": 1, "weight_decay": 0, "clip_grad": 0, "train_iters": 1}
TINY = {"device": "cpu", "seq_length": LENGTH, "global_batch_size": BATCH, "log_interval": 1}


class Texts(Dataset):
    """In transformers' form, of several lengths, and each with a prompt that has no loss."""

    def __len__(self):
        return BATCH

    def __getitem__(self, index):
        ids = torch.randint(40, (LENGTH + 1 - 2 * index,), generator=torch.Generator().manual_seed(index))
        return {"input_ids": ids, "labels": ids.masked_fill(torch.arange(len(ids)) <= index, -100)}


class Regularised(ml.Objective):
    terms: ClassVar = {"z": ml.Loss(weight=0.1), "norm": ml.Loss(weight=0.01, per="sample"), "sure": ml.Metric()}

    def sums(self, outputs, batch):
        return {
            "z": outputs.log_sum_exp.square().sum(),
            "norm": (outputs.hidden[:, 0].square() * outputs.is_labelled).sum(),
            "sure": (outputs.log_probs.exp() * outputs.is_labelled).sum(),
        }


class Focal(ml.Objective):
    terms: ClassVar = {"loss": ml.Loss(per="sample")}

    def sums(self, outputs, batch):
        return {"loss": -((1 - outputs.log_probs.exp()) ** 2 * outputs.log_probs).sum()}


def reference_terms(model):
    sums, labels = Counter(), 0
    for item in map(Texts().__getitem__, range(BATCH)):
        outputs, has_loss = model(item["input_ids"][None, :-1], output_hidden_states=True), item["labels"][1:] >= 0
        logits, hidden = outputs.logits[0, has_loss], outputs.hidden_states[-1][0, has_loss]
        log_probs = -F.cross_entropy(logits, item["labels"][1:][has_loss], reduction="none")
        labels += len(logits)
        sums["loss"] -= log_probs.sum()
        sums["z"] += logits.logsumexp(1).square().sum()
        sums["norm"] += hidden[:, 0].square().sum()
        sums["sure"] += log_probs.exp().sum()
        sums["focal"] -= ((1 - log_probs.exp()) ** 2 * log_probs).sum()
    return {name: total / (BATCH if name in ("norm", "focal") else labels) for name, total in sums.items()}


@pytest.mark.parametrize(
    ("name", "objective", "layout"),
    [
        ("gemma2", Regularised, {"tp": 2}),  # whose logits have a soft cap
        pytest.param("tied", Regularised, {}, marks=pytest.mark.quick),
        ("tied", Regularised, {"tp": 2, "pp": 2, "dp": 2, "zero_stage": 3, "pipeline_schedule": "zbv"}),
        ("tied", Regularised, {"tp": 2, "cp": 2, "sequence_parallel": False, "micro_batch_size": 2}),
        ("tied", Focal, {"tp": 3, "cp": 2}),
        ("tied", Focal, {"pp": 2, "dp": 2, "deepspeed": True, "zero_stage": 3}),
    ],
)
def test_an_objective_on_a_torch_dataset_equals_transformers(references, name, objective, layout):
    folder = str(references.folder(name))
    model = transformers.AutoModelForCausalLM.from_pretrained(folder, attn_implementation="eager")
    terms = reference_terms(model)
    expected = (
        {"loss": terms["focal"]} if objective is Focal else {name: terms[name] for name in ("loss", *objective.terms)}
    )
    (terms["focal"] if objective is Focal else terms["loss"] + 0.1 * terms["z"] + 0.01 * terms["norm"]).backward()
    result = ml.train(
        folder,
        Texts(),
        valid=Texts(),
        objective=objective(),
        return_weights=True,
        zero_shot_evaluation=True,
        **SGD,
        **TINY,
        **layout,
    )
    for row, prefix in zip(result.history, ("valid_", ""), strict=False):
        assert [row[prefix + name] for name in expected] == pytest.approx(
            [each.item() for each in expected.values()], rel=1e-5
        )
    for name, parameter in model.named_parameters():
        error = (parameter.detach() - result.weights[name] - parameter.grad).abs().max()
        assert error <= 1e-4 * parameter.grad.abs().max() + 1e-6, name


class RMSProp(ml.Optimizer):
    state_names = ("square_avg",)

    def step(self, group, grad, lr):
        grad.add_(group.main, alpha=group.weight_decay)
        average = group.state["square_avg"].lerp_(grad.square(), 0.01)
        group.main.addcdiv_(grad, average.sqrt() + 1e-3, value=-lr)


def test_an_optimizer_with_frozen_parts_equals_torchs_across_a_resume(references, tmp_path):
    ml.register_optimizer("rmsprop", RMSProp)
    folder = str(references.folder("untied"))
    model = transformers.AutoModelForCausalLM.from_pretrained(folder)
    trained = [each for name, each in model.named_parameters() if "layers.1." not in name and "embed" not in name]
    groups = [
        {"params": [each for each in trained if each.ndim == ndim], "weight_decay": decay}
        for ndim, decay in ((2, 0.1), (1, 0))
    ]
    optimizer = torch.optim.RMSprop(groups, lr=1e-3, eps=1e-3)
    for _ in range(4):
        optimizer.zero_grad()
        reference_terms(model)["loss"].backward()
        optimizer.step()
    settings = {"optimizer": "rmsprop", "lr": 1e-3, "lr_decay_style": "constant", "weight_decay": 0.1, "clip_grad": 0}
    settings |= {"train_iters": 4, "save": tmp_path / "run", "freeze": ["*.layers.1.*", "*embed*"], **TINY}
    assert ml.train(folder, Texts(), exit_interval=2, tp=2, dp=2, zero_stage=2, **settings).state.step == 2
    with pytest.raises(SystemExit, match="holds the state of --optimizer rmsprop"):
        ml.train(folder, Texts(), **settings | {"optimizer": "sgd"})
    ml.train(folder, Texts(), pp=2, **settings)
    ml.run_command("convert", ["--load", f"{tmp_path}/run", "--save", f"{tmp_path}/hf", "--to", "hf"])
    exported = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "hf")
    torch.testing.assert_close(exported.state_dict(), model.state_dict(), atol=1e-5, rtol=1e-4)


class Recorder(ml.Callback):
    def __init__(self, folder, fails_at=None):
        self.folder, self.fails_at = folder, fails_at

    def note(self, trainer, text):
        with open(self.folder / f"rank{trainer.rank}", "a") as file:
            print(text, file=file)

    def on_train_start(self, trainer):
        self.note(trainer, "start")

    def on_step_end(self, trainer, row):
        self.note(trainer, f"step {row['step']}")
        trainer.log({"twice": 2 * row["loss"]})
        if trainer.rank == 1 and trainer.state.step == 2:
            trainer.request_stop()
        if trainer.rank == 1 and trainer.state.step == self.fails_at:
            raise ValueError("my own mistake")

    def on_eval_end(self, trainer, scores):
        self.note(trainer, f"eval {sorted(scores)}")

    def on_save(self, trainer, folder):
        self.note(trainer, f"saved {folder.name} with {len(ml.read_weights(folder))}")

    def on_train_end(self, trainer):
        self.note(trainer, "end")


def test_callbacks_see_the_run_and_one_rank_can_stop_it(tmp_path):
    settings = {"dp": 2, "train_iters": 9, "save": tmp_path / "run", "eval_interval": 2, **TINY}
    result = ml.train("tiny", Texts(), valid=Texts(), callbacks=[Recorder(tmp_path)], **settings)
    events = ["start", "step 1", "step 2", "eval ['valid_loss', 'valid_ppl']", "step 3", "end"]
    assert (tmp_path / "rank1").read_text().splitlines() == events
    assert (tmp_path / "rank0").read_text().splitlines() == [*events[:-1], "saved step-00000003 with 39", "end"]
    assert (result.state.step, result.state.consumed_samples, result.checkpoint.name) == (3, 12, "step-00000003")
    assert result.history[1] == {"step": 1, "twice": 2 * result.history[0]["loss"]}


@pytest.mark.parametrize("async_save", [True, False])
def test_a_callback_that_fails_on_one_rank_costs_no_step(tmp_path, async_save):
    settings = {"dp": 2, "train_iters": 9, "save": tmp_path / "run", "async_save": async_save, **TINY}
    with pytest.raises(SystemExit, match="my own mistake"):
        ml.train("tiny", Texts(), callbacks=[Recorder(tmp_path, fails_at=1)], **settings)
    assert len(ml.read_weights(tmp_path / "run/step-00000001")) == 39


class ParallelLayer(ml.TransformerLayer):
    def forward(self, batch, hidden):
        return (hidden + self.attention(self.attention_norm(hidden), batch) + self.mlp(self.mlp_norm(hidden)),)


class ParallelDecoder(ml.Decoder):
    layer_class = ParallelLayer

    def build_mlp(self, name, index, group):
        hidden, width = self.config.hidden_size, self.config.ffn_hidden_size
        return ml.MLP(
            [ml.Projection(f"{name}.up", hidden, width)], ml.Projection(f"{name}.down", width, hidden), F.gelu, group
        )


@ml.register_family
class Parallel(ml.Family):
    name = "parallel"
    model = ParallelDecoder
    presets: ClassVar = {
        "parallel-tiny": {"num_layers": 2, "hidden_size": 24, "num_attention_heads": 3, "vocab_size": 64}
    }


def test_a_registered_family_works_in_the_commands(tmp_path, capfd):
    def run(command, flags):
        ml.run_command(command, flags.split())

    run("verify", "--model parallel-tiny --device cpu --tp 2 --pp 2 --cp 2 --recompute-granularity mlp")
    flags = f"--mock-data --seq-length 16 --device cpu --train-iters 4 --save {tmp_path}/run"
    run("pretrain-llama", f"{flags} --model parallel-tiny --tp 2 --exit-interval 2")
    run("pretrain-llama", f"{flags} --pp 2")
    assert ml.read_weights(tmp_path / "run/step-00000004")["model.layers.1.mlp.up.weight"].shape == (96, 24)
    run("plan", "--model parallel-tiny --gpus 2 --global-batch-size 4")
    assert "pretrain_llama.py --model parallel-tiny" in capfd.readouterr().out
    with pytest.raises(SystemExit, match="cannot be exported"):  # least of all as a Llama
        run("convert", f"--load {tmp_path}/run --save {tmp_path}/hf --to hf")


class NamedTwice(ml.Decoder):
    def build_norm(self, name, group):
        return super().build_norm(name.replace("post_attention", "input"), group)


def test_a_name_that_one_block_uses_twice_is_noted(capsys):
    model = NamedTwice(Parallel().stored_config(Parallel.presets["parallel-tiny"]), LENGTH)
    ml.train(model, Texts(), train_iters=1, **TINY)
    assert "are named model.layers.0.input_layernorm.weight, so they share" in capsys.readouterr().out


class Stream(IterableDataset):
    def __iter__(self):
        yield from Texts()


@pytest.mark.quick
@pytest.mark.parametrize(
    ("model", "samples", "options", "message"),
    [
        (torch.nn.Linear(1, 1), Texts(), {}, "The model is a Linear"),
        ("tiny", Stream(), {}, "The samples are a Stream"),
        ("tiny", [1, 2], {}, "must be a dict"),
        ("tiny", Texts(), {"seq_length": 9}, "tokens, but seq_length 9"),
        ("tiny", Texts(), {"learning_rate": 1}, "Unknown flag --learning-rate"),
        ("tiny", Texts(), {"tp": 1.5}, "--tp.*invalid int"),
        ("tiny", Texts(), {"optimizer": "lamb"}, "must be one of adam"),
        ("tiny", Texts(), {"freeze": ["encoder.*"]}, "matches no tensor"),
        ("tiny", Texts(), {"freeze": ["*q_proj*"]}, "fused into one parameter"),
        ("tiny", Texts(), {"freeze": ["*"]}, "nothing to train"),
        ("tiny", Texts(), {"callbacks": [print]}, "no instance of megatron_lite.Callback"),
    ],
)
def test_mistakes_are_named(model, samples, options, message):
    with pytest.raises(SystemExit, match=message):
        ml.train(model, samples, **TINY | options)


def test_the_command_line_wins_over_python_values():
    result = ml.train("tiny", Texts(), argv=["--train-samples", "8"], train_iters=5, **TINY)
    assert result.state.step == 2
