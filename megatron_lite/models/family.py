"""What the commands need of a model that they can build from settings, a checkpoint or Hugging Face's files."""

from abc import abstractmethod
from collections.abc import Mapping
from typing import Any, ClassVar, Self

from megatron_lite.config.architecture import Architecture
from megatron_lite.config.layout import LayoutConfig
from megatron_lite.config.options import UnusedFlagRule
from megatron_lite.config.span_corruption import SpanCorruptionConfig
from megatron_lite.data.samples import Samples
from megatron_lite.data.tokenizers.tokenizer import Tokenizer
from megatron_lite.layers.objective import Metric, Objective
from megatron_lite.models.model import Model
from megatron_lite.models.tensor_map import TensorMap
from megatron_lite.utils.errors import UserError


class Transformer(Model):
    """A model that is defined by an `Architecture`, and ends in an output layer over a vocabulary."""

    config_class: ClassVar[type[Architecture]]
    is_encoder_decoder: ClassVar[bool]
    embedding_name: ClassVar[str]
    head_name: ClassVar[str] = "lm_head.weight"

    def __init__(self, config: Any, seq_length: int, target_length: int = 0) -> None:
        """The lengths are the most tokens in a sample's source and in its target."""
        self.config, self.seq_length, self.target_length = config, seq_length, target_length
        self.has_dropout = config.hidden_dropout > 0 or config.attention_dropout > 0
        self.has_attention_dropout = config.attention_dropout > 0
        self.objective = Objective()

    @classmethod
    def for_pretraining(cls, config: Any, seq_length: int, spans: SpanCorruptionConfig) -> Self:
        return cls(config, seq_length)

    @classmethod
    def options_from_tokenizer(cls, tokenizer: Tokenizer) -> dict[str, int]:
        """Returns what a tokenizer decides of a model that starts from random weights."""
        return {"vocab_size": tokenizer.vocab_size}

    @abstractmethod
    def mock_samples(self, seed: int) -> Samples:
        """Returns endless random pretraining samples."""

    @abstractmethod
    def scaled_down(self, layout: LayoutConfig) -> Self:
        """Returns a small model with the same heads and options, whose sizes leave the same remainders over TP."""

    def loss_terms(self) -> Mapping[str, Metric]:
        return self.objective.terms

    def check_layout(self, layout: LayoutConfig) -> None:
        self.config.require_divisible(layout.tp)

    def unused_flag_rules(self) -> list[UnusedFlagRule]:
        return []

    def small_sizes(self, layout: LayoutConfig) -> tuple[int, dict[str, Any]]:
        """Returns the sequence length and the options that every family changes in `scaled_down`."""
        config = self.config
        return _shrunk(self.seq_length, 32, 2 * layout.tp * layout.cp), {
            "num_layers": few_layers(config.num_layers, layout),
            "hidden_size": min(config.hidden_size, 64),
            "head_size": min(config.head_size, 16),
            "ffn_hidden_size": _shrunk(config.ffn_hidden_size, 96, layout.tp),
            "vocab_size": _shrunk(config.vocab_size, 256, layout.tp),
            "attention_dropout": 0.0,  # its masks follow the layout
        }


class Family:
    """A kind of model under the name that checkpoints store: its layers, its presets, and its Hugging Face form.

    Families that share a `model` differ only in their files, so an export may take whichever of them fits.
    """

    name: ClassVar[str]  # also the model_type of config.json
    # Other values of model_type whose folders hold this model: as it is, or as the text_config of a multimodal one.
    other_types: ClassVar[tuple[str, ...]] = ()
    title: ClassVar[str] = ""  # what people call it
    model: ClassVar[type[Transformer]]
    presets: ClassVar[Mapping[str, Mapping[str, Any]]] = {}  # each a set of architecture options; not inherited
    embedding_aliases: ClassVar[tuple[str, ...]] = ()  # other names of the embedding in published files
    spare_tensors: ClassVar[tuple[str, ...]] = ()  # endings of names that published files hold and nothing reads
    renamed: ClassVar[Mapping[str, str]] = {}  # patterns in our tensors' names, and what its files have instead
    # Whether transformers ties a head that is missing or equals the embedding, whatever config.json says.
    ties_by_default: ClassVar[bool] = False

    def read_config(self, stored: Mapping[str, Any]) -> Architecture:
        """Reads a config.json, and refuses by name what the model cannot honour."""
        raise UserError(f"The family {self.name} has no Hugging Face form.")

    def unread_keys(self, stored: Mapping[str, Any]) -> list[str]:
        """Returns the keys with a value that neither `read_config` nor transformers' class for this family reads."""
        return []

    def write_config(self, config: Any) -> dict[str, Any] | None:
        """Returns the content of config.json, or None if this family's cannot describe that architecture."""
        return None

    def lacking_in_transformers_4(self, config: Any) -> str | None:
        """Returns the end of "transformers 4 cannot ...", if only transformers 5 computes that architecture."""
        return None

    def tensor_map(self, config: Any) -> TensorMap:
        """Returns how Hugging Face's files hold the tensors of that architecture."""
        return TensorMap(renamed=self.renamed)

    def stored_config(self, stored: Mapping[str, Any]) -> Architecture:
        return self.model.config_class.from_stored(stored)

    def stored_model(self, stored: Mapping[str, Any]) -> Transformer:
        """Builds a checkpoint's model, for uses that do not depend on the length of a sample."""
        return self.model(self.stored_config(stored), 1, 1)


def few_layers(count: int, layout: LayoutConfig) -> int:
    return count if layout.pipeline_layers else min(count, layout.stages + 1)


def _shrunk(size: int, about: int, ranks: int) -> int:
    return min(size, -(-about // ranks) * ranks + size % ranks)
