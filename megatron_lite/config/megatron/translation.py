"""Turns Megatron's spellings into our options, and finds everything that cannot be turned."""

import math
import re
from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

from megatron_lite.config.experts import expert_layers
from megatron_lite.config.latent_attention import LatentAttentionOptions
from megatron_lite.config.megatron.spellings import DERIVED, RENAMED, SWITCHES, VALUES
from megatron_lite.config.options import flag_name
from megatron_lite.config.run import batch_size_schedule
from megatron_lite.utils.errors import UserError, require

_YARN_FLAGS = ("--rotary-scaling-factor", "--mscale", "--mscale-all-dim")


class Translation:
    """Applies Megatron's flags to the user's options in `values`, and lists in `refusals` those that it cannot."""

    def __init__(
        self, values: Mapping[str, Any], flags: Mapping[str, Sequence[str]], options: Collection[str], is_gpt: bool
    ) -> None:
        """`flags` are those of spellings.py, and `options` the command's. `is_gpt` is for Megatron's defaults."""
        self.values, self.notices, self.refusals = dict(values), list[str](), list[str]()
        self._options, self._is_gpt = options, is_gpt
        self._set_by: dict[str, str] = {}
        self._given: dict[str, Any] = {}
        for flag, words in flags.items():
            with self._collecting():
                self._given[flag] = _value_of(flag, words)
        self._respell_values()
        for flag, value in self._given.items():
            with self._collecting():
                self._set(flag, **({RENAMED[flag][0]: value} if flag in RENAMED else SWITCHES.get(flag, {})))
        for rule in (
            *(self._vocabulary, self._gpt_oss_activation, self._sinks, self._window, self._linear_attention),
            *(self._yarn, self._positions, self._latent_attention, self._virtual_stages, self._schedules),
        ):
            with self._collecting():
                rule()

    @contextmanager
    def _collecting(self) -> Iterator[None]:
        try:
            yield
        except UserError as error:
            self.refusals.append(str(error))

    def _set(self, flag: str, **options: Any) -> None:
        for name, value in options.items():
            require(name in self._options, f"{flag} sets {flag_name(name)}, which this command does not take.")
            before = self.values.setdefault(name, value)
            other = self._set_by.get(name, flag_name(name))
            require(before == value, f"{flag} sets {flag_name(name)} to {value}, but {other} gives {before}.")
            self._set_by[name] = flag

    def _set_unless_given(self, flag: str, **options: Any) -> None:
        self._set(flag, **{name: value for name, value in options.items() if name not in self.values})

    def _needed(self, name: str, flag: str) -> int:
        require(self.values.get(name, 0) > 0, f"{flag} needs {flag_name(name)} beside it.")
        return self.values[name]

    def _layers(self, flag: str, mark: int) -> tuple[int, ...]:
        """Returns every Nth layer if the flag is a number N, and else those that have `mark` in its list."""
        text, count = self._given[flag], self._needed("num_layers", flag)
        try:
            ones = expert_layers(text, count)
        except UserError as error:
            raise UserError(str(error).replace("--moe-layer-freq", flag)) from None
        if text.isdecimal():
            return tuple(range(int(text) - 1, count, int(text)))
        return tuple(layer for layer in range(count) if (layer in ones) == mark)

    def _respell_values(self) -> None:
        for name, spellings in VALUES.items():
            if (theirs := self.values.get(name)) in spellings:
                self.values[name] = spellings[theirs]
                if self.values[name] is None:
                    del self.values[name]
                    self.notices.append(f"{flag_name(name)} {theirs} has no effect. The device decides.")

    def _vocabulary(self) -> None:
        flag, values = "--tokenizer-type NullTokenizer", self.values
        if values.get("tokenizer_type") == "NullTokenizer" and "vocab_size" in self._options:
            del values["tokenizer_type"]
            size = self._needed("vocab_size", flag)
            if values.pop("tokenizer", None):
                self.notices.append(f"--tokenizer-model has no effect with {flag}.")
            needs_eod = any(map(values.get, ("reset_attention_mask", "reset_position_ids", "eod_mask_loss")))
            if needs_eod and "eod_id" not in values:
                self._set(flag, eod_id=size - 1)
                self.notices.append(
                    f"With {flag}, the token {size - 1} ends a document. Up to megatron-core 0.16 that was {size}: "
                    f"for such data, give --vocab-size {size + 1}."
                )
        if (rows := self._given.get("--padded-vocab-size")) is not None:
            tokens = values.pop("vocab_size", rows)
            require(tokens <= rows, f"--padded-vocab-size {rows} is below --vocab-size {tokens}.")
            self._set("--padded-vocab-size", vocab_size=rows)

    def _gpt_oss_activation(self) -> None:
        given = self._given
        form = "--quick-geglu" in given, given.get("--glu-linear-offset", 0), given.get("--activation-func-clamp-value")
        if form != (False, 0, None):
            require(
                form == (True, 1, 7),
                "--quick-geglu, --glu-linear-offset and --activation-func-clamp-value are built only together, as "
                "gpt-oss has them: with an offset of 1 and a clamp of 7.",
            )
            self._set("--quick-geglu", activation_func="clamped_swiglu", gated_linear_unit=True)

    def _latent_attention(self) -> None:
        if self._is_gpt and self.values.get("multi_latent_attention"):
            # There, --qk-layernorm gives the narrow vectors the norms that ours always have.
            has_norms = self.values.pop("qk_norm", False)
            require(
                has_norms and self.values.get("position_embedding_type") == "rope",
                "Of Megatron's forms of --multi-latent-attention, only that with --qk-layernorm and "
                "--position-embedding-type rope is built. Give both.",
            )

    def _sinks(self) -> None:
        if (kind := self._given.get("--softmax-type")) is not None:
            require(kind in ("vanilla", "learnable"), f"--softmax-type is {kind}, but must be vanilla or learnable.")
            self._set("--softmax-type", attention_sinks=kind == "learnable")

    def _window(self) -> None:
        if (size := self._given.get("--window-size")) is not None:
            match = re.fullmatch(r"\(?(\d+), ?0\)?", size)
            if match is None:
                raise UserError(f"--window-size is {size}, but must be LEFT,0: a causal model sees no later token.")
            self._set("--window-size", sliding_window=int(match[1]) + 1)
        if (flag := "--window-attn-skip-freq") in self._given:
            self._set(flag, full_attention_layers=self._layers(flag, mark=0))

    def _linear_attention(self) -> None:
        flag, variant = "--linear-attention-freq", self._given.get("--experimental-attention-variant")
        require(
            variant in (None, "gated_delta_net", "gdn"),
            f"--experimental-attention-variant is {variant}, but only gated_delta_net is built.",
        )
        require(bool(variant) == (flag in self._given), f"Give --experimental-attention-variant and {flag} together.")
        if variant:
            full = self._layers(flag, mark=0)
            layers = tuple(layer for layer in range(self.values["num_layers"]) if layer not in full)
            self._set(flag, linear_attention_layers=layers)

    def _yarn(self) -> None:
        given, values = self._given, self.values
        is_latent, kind = values.get("multi_latent_attention"), given.get("--rope-type", "yarn")
        require(kind in ("rope", "yarn"), f"--rope-type is {kind}, but must be rope or yarn.")
        has_yarn = is_latent and kind == "yarn"
        if values.get("position_embedding_type") == "yarn":
            values["position_embedding_type"], has_yarn = "rope", True
        require(has_yarn or given.get("--rope-type") != "yarn", "--rope-type yarn needs --multi-latent-attention.")
        factor = given.get("--rotary-scaling-factor", 1.0)
        require(1 <= factor < math.inf, f"--rotary-scaling-factor is {factor}, but must be at least 1.")

        def magnitude(flag: str, default: float) -> float:
            require(given.get(flag, default) >= 0, f"{flag} must be at least 0.")
            return 1 + 0.1 * given.get(flag, default) * math.log(factor)

        rotated, whole = magnitude("--mscale", 1.0), magnitude("--mscale-all-dim", 0.0)
        if is_latent and whole != 1:  # under either --rope-type
            latent = LatentAttentionOptions.from_values(values)
            channels = latent.qk_head_dim + latent.qk_pos_emb_head_dim
            self._set("--mscale-all-dim", softmax_scale=whole**2 / math.sqrt(channels))
        if has_yarn and factor > 1:
            flag = "--rotary-scaling-factor"
            self._set(flag, rope_scaling="yarn", rope_scaling_factor=factor, rope_attention_factor=rotated / whole)
            self._set_unless_given(flag, rope_original_length=4096)
        elif "--mscale-all-dim" not in self._set_by.values():
            when = "without YaRN and a factor above 1"
            self.notices += [f"{flag} has no effect {when}." for flag in _YARN_FLAGS if flag in given]

    def _positions(self) -> None:
        if (flag := "--no-position-embedding") in self._given and self.values.get("position_embedding_type") != "rope":
            self._set(flag, position_embedding_type="none")
        if "--use-rope-scaling" in self._given:
            self._set_unless_given("--use-rope-scaling", rope_scaling_factor=8.0, rope_original_length=8192)
        if (flag := "--rotary-seq-len-interpolation-factor") in self._given:
            self._set(flag, rope_scaling="linear", rope_scaling_factor=self._given[flag])
        if (flag := "--no-rope-freq") in self._given:
            self._set(flag, no_rope_layers=self._layers(flag, mark=1))

    def _virtual_stages(self) -> None:
        if (flag := "--num-layers-per-virtual-pipeline-stage") in self._given:
            layers = self.values.get("pp", 1) * self._given[flag]
            require(layers > 0, f"{flag} and --pp must be at least 1.")
            # Rounded up, as Megatron may count the embedding and the loss as layers.
            self._set(flag, virtual_stages=math.ceil(self._needed("num_layers", flag) / layers))

    def _schedules(self) -> None:
        for flag, name in (("--lr-warmup-tokens", "lr_warmup_samples"), ("--lr-decay-tokens", "lr_decay_samples")):
            if flag in self._given:
                self._set(flag, **{name: self._given[flag] // self._needed("seq_length", flag)})
        if words := self.values.get("step_batch_size_schedule"):
            self._set("--step-batch-size-schedule", global_batch_size=batch_size_schedule(words)[-1][1])


def _value_of(flag: str, words: Sequence[str]) -> Any:
    kind = bool if flag in SWITCHES else RENAMED[flag][1] if flag in RENAMED else DERIVED[flag][0]
    text = " ".join(words)
    if kind is bool:
        require(not words, f"{flag} takes no value, but is followed by {text}.")
        return True
    require(len(words) == 1, f"{flag} takes one value.")
    try:
        return kind(text)
    except ValueError:
        raise UserError(f"{flag} is {text}, but must be a {'whole ' if kind is int else ''}number.") from None
