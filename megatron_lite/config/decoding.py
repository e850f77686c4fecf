"""How text is generated, and how it is scored."""

from dataclasses import dataclass

from megatron_lite.config.options import OptionGroup, option
from megatron_lite.utils.errors import require


@dataclass(frozen=True, kw_only=True)
class DecodingConfig(OptionGroup):
    """Decoding (greedy unless asked)."""

    max_target_length: int = option(
        128,
        "The most tokens to generate. A training target is cut at this length too.",
        aliases=("max_new_tokens",),
        at_least=1,
    )
    num_beams: int = option(1, "Search with this many beams.", at_least=1)
    length_penalty: float = option(1.0, "Divide a beam's log-probability by its length to this power.")
    temperature: float | None = option(None, "Sample from the logits divided by this. 0 is greedy.", at_least=0)
    top_k: int | None = option(None, "Sample among this many likeliest tokens.", at_least=1)
    top_p: float | None = option(None, "Sample among the likeliest tokens that make up this probability.", above=0)

    def check(self) -> None:
        require((self.top_p or 1) <= 1, f"--top-p is {self.top_p}, but a probability is at most 1.")
        require(not (self.samples and self.num_beams > 1), "--num-beams searches, and does not sample. Choose one.")
        require(self.samples or not (self.top_k or self.top_p), "--temperature 0 is greedy. Drop --top-k and --top-p.")
        require(self.length_penalty == 1 or self.num_beams > 1, "--length-penalty needs --num-beams above 1.")

    @property
    def samples(self) -> bool:
        return self.temperature != 0 and (self.temperature, self.top_k, self.top_p) != (None, None, None)


@dataclass(frozen=True, kw_only=True)
class ScoringConfig(OptionGroup):
    """Scores of generated text."""

    metrics: tuple[str, ...] = option(
        (),
        "Generate text in each evaluation, and compute these scores. f1 compares the items of extraction tasks.",
        choices=("rouge", "exact_match", "f1"),
    )
    output_dir: str | None = option(None, "The folder for predictions and results. Default: evaluation/ in --save.")
    input_record_file: str | None = option(None, "Write every source and target to this file, as the model sees it.")
