"""A built-in model with a loss term, a metric, an optimizer, frozen parts, a callback and a dataset of your own.

python examples/own_recipe.py --tp 2 --dp 2
"""

import sys

import torch
from torch import Tensor
from torch.utils.data import Dataset

import megatron_lite as ml


class Counting(Dataset[dict[str, Tensor]]):
    """Runs of different lengths that count in steps of 3."""

    def __len__(self) -> int:
        return 1000

    def __getitem__(self, index: int) -> dict[str, Tensor]:
        return {"input_ids": (index + 3 * torch.arange(10 + index % 7)) % 50}


class WithZLoss(ml.Objective):
    """Adds PaLM's z-loss to the cross-entropy, and logs the labels' mean probability."""

    terms = {"z_loss": ml.Loss(weight=1e-3), "confidence": ml.Metric()}  # noqa: RUF012

    def sums(self, outputs: ml.HeadOutputs, batch: ml.MicroBatch) -> dict[str, Tensor]:
        confidence = outputs.log_probs.exp() * outputs.is_labelled
        return {"z_loss": outputs.log_sum_exp.square().sum(), "confidence": confidence.sum()}


class Lion(ml.Optimizer):
    state_names = ("momentum",)

    def step(self, group: ml.ParamGroup, grad: Tensor, lr: float) -> None:
        momentum = group.state["momentum"]
        group.main.mul_(1 - lr * group.weight_decay).sub_(momentum.lerp(grad, 0.1).sign_(), alpha=lr)
        momentum.lerp_(grad, 0.01)


class StopWhenSure(ml.Callback):
    def on_step_end(self, trainer: ml.Trainer, row: ml.Row) -> None:
        if row["confidence"] > 0.5:
            trainer.request_stop()


if __name__ == "__main__":
    ml.register_optimizer("lion", Lion)
    result = ml.train(
        "tiny",
        Counting(),
        objective=WithZLoss(),
        freeze=["model.layers.0.*"],
        callbacks=[StopWhenSure()],
        return_weights=True,
        argv=sys.argv[1:],  # flags win over the values below
        optimizer="lion",
        lr=3e-3,
        seq_length=16,
        train_iters=200,
    )
    if result and result.weights:
        print(f"Stopped at step {result.state.step}, with {len(result.weights)} tensors.")
