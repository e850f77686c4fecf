"""How long a run is, what it starts from, and what it reports."""

import itertools
import math
import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from megatron_lite.config.options import OptionGroup, option
from megatron_lite.utils.errors import UserError, require

DEFAULT_GLOBAL_BATCH = 8
DEFAULT_MOCK_STEPS = 100
_SUFFIXES = {"": 1, "K": 10**3, "M": 10**6, "B": 10**9, "T": 10**12}


def micro_batch_count(samples: int, micro_batch_size: int, dp: int) -> int:
    """Returns the micro-batches that each replica runs. Rows without labels fill up the last."""
    return math.ceil(samples / (micro_batch_size * dp))


def batch_size_schedule(words: Sequence[str]) -> list[tuple[int, int]]:
    """Returns the entries of --step-batch-size-schedule in order: a count of tokens, and the size from there on."""
    entries = []
    for entry in " ".join(words).replace(",", " ").split():
        match = re.fullmatch(r"(\d{1,18}(?:\.\d+)?)([KMBT]?):([1-9]\d{0,8})", entry.upper())
        if match is None:
            raise UserError(f"--step-batch-size-schedule has '{entry}', but each entry is TOKENS:SIZE, as in 2.4B:320.")
        entries.append((int(float(match[1]) * _SUFFIXES[match[2]]), int(match[3])))
    starts = {tokens for tokens, _ in entries}
    require(
        0 in starts and len(starts) == len(entries),
        "--step-batch-size-schedule needs a size at 0 tokens, and can have only one at any count.",
    )
    return sorted(entries)


@dataclass(frozen=True)
class BatchSizes:
    """The global batch at each point of a run."""

    full: int
    earlier: tuple[tuple[int, int], ...] = ()  # in order: a count of consumed samples, and the size of steps below it

    def at(self, consumed: int) -> int:
        return next((size for end, size in self.earlier if consumed < end), self.full)

    def steps_between(self, consumed: int, total: int) -> int:
        """Counts the steps from `consumed` samples to `total`. A last partial batch is dropped."""
        steps = 0
        for end, size in self.earlier:
            count = max(0, min(math.ceil((end - consumed) / size), (total - consumed) // size))
            consumed, steps = consumed + count * size, steps + count
            if consumed < end:
                return steps
        return steps + max(0, total - consumed) // self.full

    def samples_in(self, steps: int, consumed: int = 0) -> int:
        """The count of consumed samples after that many more steps."""
        for end, size in self.earlier:
            count = max(0, min(math.ceil((end - consumed) / size), steps))
            consumed, steps = consumed + count * size, steps - count
        return consumed + steps * self.full


@dataclass(frozen=True, kw_only=True)
class RunConfig(OptionGroup):
    """Length and batches."""

    seq_length: int | None = option(
        None,
        "The number of tokens in a pretraining sample. Default: a decoder's context up to 2048, or 512 in a T5's "
        "source.",
        at_least=1,
    )
    micro_batch_size: int = option(1, "The number of samples in one forward pass.", at_least=1)
    global_batch_size: int | None = option(
        None,
        f"The number of samples in one step. Default: {DEFAULT_GLOBAL_BATCH}, rounded up to a multiple of "
        "micro-batch x DP.",
        at_least=1,
    )
    rampup_batch_size: tuple[int, ...] = option(
        (),
        "Give FIRST INCREMENT SAMPLES. The global batch grows from FIRST to its full size in such increments, over "
        "that many samples.",
        at_least=1,
    )
    step_batch_size_schedule: tuple[str, ...] = option(
        (),
        "Entries of TOKENS:SIZE, which give the global batch from each count of tokens on, as in 0:16 2.4B:320. The "
        "last is the full size.",
    )
    eval_micro_batch_size: int | None = option(
        None, "The number of samples in one forward pass of an evaluation. Default: --micro-batch-size.", at_least=1
    )
    train_iters: int | None = option(None, "The run's length in steps. Default: one epoch.", at_least=0)
    train_samples: int | None = option(None, "The run's length in samples.", at_least=1)
    train_tokens: int | None = option(None, "A pretraining run's length in tokens.", at_least=1)
    train_epochs: float | None = option(None, "The run's length in passes over the training data.", above=0)
    seed: int = option(
        1234, "The seed of the initial weights, the order of samples and dropout.", at_least=0, below=2**63
    )
    accumulation_steps: int | None = None  # what a DeepSpeed JSON fixes, while the planner has yet to choose DP

    mutually_exclusive = (
        ("train_iters", "train_samples", "train_tokens", "train_epochs"),
        ("rampup_batch_size", "step_batch_size_schedule"),
    )

    def check(self) -> None:
        require(
            len(self.rampup_batch_size) in (0, 3), "--rampup-batch-size takes three numbers: FIRST INCREMENT SAMPLES."
        )

    @property
    def forward_micro_batch_size(self) -> int:
        """Returns the samples in a pass that needs no gradients."""
        return self.eval_micro_batch_size or self.micro_batch_size

    def samples_per_step(self, dp: int) -> int:
        unit = self.micro_batch_size * dp
        return self.global_batch_size or math.ceil(DEFAULT_GLOBAL_BATCH / unit) * unit

    def batch_sizes(self, dp: int) -> BatchSizes:
        full = self.samples_per_step(dp)
        if self.step_batch_size_schedule:
            if self.seq_length is None:
                raise UserError("--step-batch-size-schedule counts tokens, so it needs --seq-length.")
            pairs = itertools.pairwise(batch_size_schedule(self.step_batch_size_schedule))
            return BatchSizes(full, tuple((end // self.seq_length, size) for (_, size), (end, _) in pairs))
        if not self.rampup_batch_size:
            return BatchSizes(full)
        first, increment, samples = self.rampup_batch_size
        require(
            first < full and (full - first) % increment == 0,
            f"--rampup-batch-size {first} {increment} {samples} must reach --global-batch-size {full} in whole "
            "increments.",
        )
        sizes = range(first, full, increment)  # at even intervals over those samples
        return BatchSizes(full, tuple((math.ceil(samples * n / len(sizes)), size) for n, size in enumerate(sizes, 1)))

    def samples(self, sizes: BatchSizes, seq_length: int, count_epoch: Callable[[], int | None]) -> int:
        """Returns the run's length in samples."""
        if self.train_iters is not None:
            return sizes.samples_in(self.train_iters)
        if self.train_samples or self.train_tokens:
            samples = self.train_samples or (self.train_tokens or 0) // seq_length
        elif (samples_per_epoch := count_epoch()) is None:
            require(self.train_epochs is None, "This data is endless, so it has no epochs. Use --train-iters.")
            return sizes.samples_in(DEFAULT_MOCK_STEPS)
        else:
            samples = int((self.train_epochs or 1) * samples_per_epoch)
        require(
            samples >= sizes.at(0),
            f"The run is {samples} samples long, which is less than one step of --global-batch-size {sizes.at(0)}.",
        )
        return samples


@dataclass(frozen=True, kw_only=True)
class OutputConfig(OptionGroup):
    """Logs and evaluation."""

    log_interval: int = option(10, "Print a progress line and write metrics every this many steps.", at_least=1)
    log_layer_grad_norms: bool = option(False, "Add the gradient norm of each layer to the metrics.")
    eval_interval: int = option(1000, "Evaluate every this many steps, and at the end.", at_least=1)
    eval_interval_epochs: float | None = option(
        None, "Evaluate every this many epochs, which may be a fraction.", aliases=("val_check_interval",), above=0
    )
    zero_shot_evaluation: bool = option(False, "Also evaluate before the first step.")
    eval_iters: int = option(
        100,
        "The most global batches that an evaluation reads. 0 turns evaluation off. finetune reads all unless this is "
        "given.",
        at_least=0,
    )
    tensorboard_dir: str | None = option(None, "Write TensorBoard events to this folder.", is_local=True)
    tensorboard_queue_size: int = option(
        1000, "The number of TensorBoard events that may wait to be written, for up to 30 s.", at_least=1
    )
    log_timers_to_tensorboard: bool = option(False, "Also write the seconds of each part of a step to TensorBoard.")
    log_batch_size_to_tensorboard: bool = option(False, "Also write the global batch size to TensorBoard.")
    log_validation_ppl_to_tensorboard: bool = option(True, "Also write each evaluation's perplexity to TensorBoard.")
    metrics_file: str | None = option(
        None, "Write a line of JSON to this file for each logged step and each evaluation.", is_local=True
    )
    wandb_project: str | None = option(None, "Also log to this Weights & Biases project.")
    wandb_exp_name: str | None = option(None, "The run's name in Weights & Biases.")
    wandb_save_dir: str | None = option(None, "The local folder of Weights & Biases. Default: ./wandb.", is_local=True)
    wandb_offline: bool = option(
        False, "Only write the local folder of Weights & Biases, for `wandb sync` to upload later."
    )
    profile: bool = option(False, "Write a PyTorch trace of some steps, for Perfetto or chrome://tracing.")
    profile_step_start: int = option(3, "The first step in the trace.", at_least=1)
    profile_step_end: int | None = option(None, "The last step in the trace. Default: the first.", at_least=1)
    profile_ranks: tuple[int, ...] = option((0,), "The ranks that write a trace.", at_least=0)
    profile_dir: str | None = option(
        None, "The folder for traces. Default: --tensorboard-dir, or else ./profiles.", is_local=True
    )

    mutually_exclusive = (("eval_interval", "eval_interval_epochs"),)

    def check(self) -> None:
        require(self.profiled_steps, f"--profile-step-end {self.profile_step_end} comes before --profile-step-start.")

    @property
    def profiled_steps(self) -> range:
        return range(self.profile_step_start, (self.profile_step_end or self.profile_step_start) + 1)
