"""A model class for lm-evaluation-harness. It turns requests into token ids, and starts ranks that answer them."""

import hashlib
import json
import sys
from collections.abc import Callable, Mapping, Sequence
from functools import cached_property, partial
from typing import Any

import numpy as np
from lm_eval.api.instance import Instance
from lm_eval.api.model import TemplateLM
from lm_eval.api.registry import register_model
from lm_eval.models.utils import normalize_gen_kwargs, postprocess_generated_text
from lm_eval.utils import get_rolling_token_windows, make_disjoint_window

from megatron_lite.api.harness_ranks import ScoredModel, generate_on_rank, score_on_rank
from megatron_lite.checkpoint.tokenizer_files import stop_ids
from megatron_lite.config.commands import HARNESS_MODEL
from megatron_lite.config.decoding import DecodingConfig
from megatron_lite.config.options import UnusedFlagRule
from megatron_lite.config.resolve import Environment
from megatron_lite.config.settings import HarnessSettings
from megatron_lite.config.sft import PromptConfig
from megatron_lite.data.sft.chat.conversation import Conversation
from megatron_lite.data.sft.examples import ExampleReader
from megatron_lite.distributed.launch import current_environment, launch
from megatron_lite.distributed.rank import Task
from megatron_lite.distributed.rank_info import is_first_rank
from megatron_lite.generation.generator import Generator
from megatron_lite.generation.likelihood import Continuation
from megatron_lite.generation.scorer import answer_text
from megatron_lite.generation.stop_texts import StopTexts
from megatron_lite.models.family import Transformer
from megatron_lite.pipeline.partition import partition_model
from megatron_lite.training.decoder_notices import length_notices
from megatron_lite.training.fp8 import check_fp8_model
from megatron_lite.training.inference import TRAINING_OPTIONS, inference_source
from megatron_lite.utils.errors import UserError, require

_DEFAULT_MAX_LENGTH, _DEFAULT_NEW_TOKENS = 2048, 256  # the harness's own
_NO_LIMIT = int(1e30)  # transformers' model_max_length for that
_SPACED = (" .", " ?", " !", " ,", " ' ", " n't", " 'm", " 's", " 've", " 're")
_GENERATION_OPTIONS = (
    "until",
    "max_gen_toks",
    "do_sample",
    "temperature",
    "top_k",
    "top_p",
    "num_beams",
    "length_penalty",
)
_NEUTRAL_OPTIONS = {"repetition_penalty": 1, "min_p": 0, "no_repeat_ngram_size": 0}


@register_model("megatron_lite")
class MegatronLiteLM(TemplateLM):
    """Any model that --load takes, under any layout. Its keywords are the flags, as in tp=2 or batch_size=16.

    Each call starts the ranks and reads the weights, and the harness makes one call for each kind of request.
    """

    def __init__(self, load: Any = None, *, settings: HarnessSettings | None = None, **flags: Any) -> None:
        super().__init__()
        if flags.get("device") == "cuda:0":  # the harness's default. Each rank takes a GPU of its own.
            flags["device"] = "cuda"
        self._settings = settings or HARNESS_MODEL.resolve((), current_environment(), {"load": load, **flags})
        settings, source = self._settings, inference_source(self._settings)
        self._stored = stored = source.open(settings.harness.load)
        self._config, self._tokenizer = source.architecture(stored), source.required_tokenizer(stored)
        self._model_class = source.family(stored).model
        self._has_encoder = self._model_class.is_encoder_decoder
        self._stop_ids = stop_ids(*source.record(stored, self._config), self._tokenizer)
        self._chats = ExampleReader(PromptConfig(), self._tokenizer, self._has_encoder, source.chat_template)
        self.backend = "seq2seq" if self._has_encoder else "causal"
        self.max_length = settings.harness.max_length or self._config.context_length or self._tokenizer_length()
        model = self._model(self.max_length)
        partition_model(model, settings.layout)
        stored.weights.require_match(model.logical_tensors())
        rules = UnusedFlagRule(True, TRAINING_OPTIONS, "on scoring"), *settings.layout.unused_flag_rules()
        notices = [*source.notices, *settings.notices, *settings.unused_flag_notices(*rules)]
        notices += check_fp8_model(model, settings.compute)
        if self.max_length > (self._config.context_length or self.max_length):
            notices.append(f"--max-length is more than the model's context of {self._config.context_length:,}.")
        _note(*notices)

    @property
    def eot_token_id(self) -> int:
        if self._tokenizer.eos_id is None:
            raise UserError(f"The tokenizer {self._tokenizer.name} has no EOS token, which this task needs.")
        return self._tokenizer.eos_id

    @property
    def prefix_token_id(self) -> int:
        """The token that stands for an empty context."""
        return self.eot_token_id if self._tokenizer.bos_id is None else self._tokenizer.bos_id

    @property
    def tokenizer_name(self) -> str:
        """Tells the harness's cached chat prompts apart."""
        return hashlib.sha256(repr((self._tokenizer.name, self.chat_template())).encode()).hexdigest()[:16]

    def chat_template(self, chat_template: bool | str = False) -> str:
        require(
            isinstance(chat_template, bool) or chat_template == "default",
            f"apply_chat_template is {chat_template!r}, but only the default template is applied. Give another as "
            "--chat-template.",
        )
        return self._chats.template.source

    def apply_chat_template(self, chat_history: list[dict[str, str]], add_generation_prompt: bool = True) -> str:
        template, conversation = self._chats.template, Conversation(chat_history)
        return template.prompt(conversation).text if add_generation_prompt else template.unfinished(conversation)

    def get_model_info(self) -> dict[str, str]:
        """Returns what the harness adds to its results, as a run's folder alone does not say which step was scored."""
        return {"model_folder": str(self._stored.folder), "model_dtype": str(self._settings.compute.precision)}

    def tok_encode(self, string: str, add_special_tokens: bool | None = None, **_: Any) -> list[int]:
        """Encodes a text as fine-tuning does a source. The special tokens that it spells are kept, as in a chat."""
        (ids,) = self._tokenizer.encode_chat([string])
        if add_special_tokens is False:
            return ids
        if self._has_encoder:
            return [*ids, self.eot_token_id]
        return ids if ids[:1] == self._leading_ids[:1] else self._leading_ids + ids

    def loglikelihood_rolling(self, requests: Sequence[Instance], disable_tqdm: bool = False) -> list[float]:
        owners, windows = [], []
        for number, request in enumerate(requests):
            ids = self.tok_encode(request.args[0])
            for window in get_rolling_token_windows(ids, self.prefix_token_id, self.max_length, context_len=1):
                context, tokens = make_disjoint_window(window)
                owners.append(number)
                windows.append((None, context, tokens))
        totals = [0.0] * len(requests)
        for number, (log_probability, _) in zip(owners, self._loglikelihood_tokens(windows), strict=True):
            totals[number] += log_probability
        return totals

    def generate_until(self, requests: Sequence[Instance], disable_tqdm: bool = False) -> list[str]:
        groups: dict[tuple[DecodingConfig, tuple[str, ...]], dict[int, np.ndarray]] = {}
        cut = longest = 0
        for number, request in enumerate(requests):
            decoding, until = _read_generation_options(request.args[1])
            new_tokens = decoding.max_target_length
            room = self.max_length if self._has_encoder else self.max_length - new_tokens
            require(
                room > 0,
                f"A task generates up to {new_tokens:,} tokens, which leaves no room for its prompt in "
                f"{self.max_length:,}. Raise --max-length, or lower the task's max_gen_toks.",
            )
            ids = self.tok_encode(request.args[0]) or [self.prefix_token_id]
            cut, longest = cut + (len(ids) > room), max(longest, min(len(ids), room) + new_tokens)
            groups.setdefault((decoding, until), {})[number] = np.array(ids[-room:], np.int32)
        self._note_cuts(cut)
        work = [(self._generator(*options), prompts) for options, prompts in groups.items()]
        tokens = self._on_ranks(generate_on_rank, work, longest, [each.args for each in requests]) if work else {}
        texts = [""] * len(requests)
        for (generator, prompts), (_, until) in zip(work, groups, strict=True):
            for number in prompts:
                text = answer_text(tokens[number], generator, self._tokenizer)
                texts[number] = postprocess_generated_text(self._cleaned_up(text), list(until), None)
        return texts

    def _loglikelihood_tokens(
        self, requests: Sequence[tuple[Any, list[int], list[int]]], **_: Any
    ) -> list[tuple[float, bool]]:
        continuations, cut = {}, 0
        for number, (_, context, tokens) in enumerate(requests):
            require(
                len(tokens) <= self.max_length,
                f"A continuation has {len(tokens):,} tokens, more than the {self.max_length:,} of --max-length.",
            )
            # A causal model does not read the last token.
            room = self.max_length if self._has_encoder else self.max_length + 1 - len(tokens)
            cut += len(context) > room
            if tokens:
                kept = context[-room:] or [self.prefix_token_id]
                continuations[number] = Continuation(np.array(kept, np.int32), np.array(tokens, np.int32))
        self._note_cuts(cut)
        work = list(continuations.values())
        longest = max((len(each.context) + len(each.tokens) - 1 for each in work), default=0)
        results = self._on_ranks(score_on_rank, work, longest, requests) if work else []
        scores = dict(zip(continuations, results, strict=True))
        return [scores.get(number, (0.0, True)) for number in range(len(requests))]  # no token at all is certain

    @cached_property
    def _leading_ids(self) -> list[int]:
        """The tokens that the tokenizer puts before each text, such as BOS."""
        (whole,), (bare,) = (self._tokenizer.encode_batch(["a"], adds) for adds in (True, False))
        return whole[: whole.index(bare[0])] if bare else []

    def _tokenizer_length(self) -> int:
        """Returns the length that the tokenizer's settings give, as the harness does for a model without a context."""
        length = self._tokenizer.settings.values.get("model_max_length")
        return length if isinstance(length, int) and 0 < length < _NO_LIMIT else _DEFAULT_MAX_LENGTH

    def _cleaned_up(self, text: str) -> str:
        """Drops the spaces that transformers drops, if a T5's tokenizer asks for that. It never does so for BPE."""
        if self._has_encoder and self._tokenizer.settings.switch("clean_up_tokenization_spaces"):
            for spaced in _SPACED:
                text = text.replace(spaced, spaced.strip())
        return text

    def _model(self, length: int) -> Transformer:
        return self._model_class(self._config, length, length if self._has_encoder else 0)

    def _generator(self, decoding: DecodingConfig, until: tuple[str, ...]) -> Generator:
        # A beam that ended early would rank otherwise, so beams go on, and their text is cut afterwards.
        stop_texts = StopTexts(until, self._tokenizer) if until and decoding.num_beams == 1 else None
        return Generator(decoding, self._config.vocab_size, self._stop_ids, self._settings.harness.seed, stop_texts)

    def _on_ranks(self, function: Callable[..., Any], work: Any, length: int, requests: Sequence[Any]) -> Any:
        """Returns what `function` makes of the `work`, whose longest sample has `length` tokens.

        A launcher's processes each run the harness, and must have been given the same `requests` by it.
        """
        settings = self._settings
        job = ScoredModel(settings, self._model(length), self._stored)
        _note(*length_notices(self._config, length))

        def prepare(environment: Environment) -> Task:
            signature = {}
            if environment.world_size is not None:
                signature = settings.signature() | {
                    "the requests": hashlib.sha256(json.dumps(requests).encode()).hexdigest()[:16],
                    "the model": str(self._config),
                    "the weights": self._stored.weights.fingerprint(),
                }
            return Task.on_layout(partial(function, job, work), settings, signature)

        return launch(prepare, [function.__module__])

    def _note_cuts(self, count: int) -> None:
        if count:
            _note(f"{count:,} contexts lose their start, to fit into {self.max_length:,} tokens. See --max-length.")


def _read_generation_options(given: Mapping[str, Any]) -> tuple[DecodingConfig, tuple[str, ...]]:
    """Returns a task's decoding, and the texts that end an answer."""
    options = normalize_gen_kwargs(dict(given), _DEFAULT_NEW_TOKENS)
    unknown = [key for key in options if key not in _GENERATION_OPTIONS and options[key] != _NEUTRAL_OPTIONS.get(key)]
    require(
        not unknown,
        f"A task asks for {', '.join(unknown)} in its generation_kwargs, which is not built. These are: "
        f"{', '.join(_GENERATION_OPTIONS)}.",
    )
    values = {key: options[key] for key in ("num_beams", "length_penalty") if options.get(key) is not None}
    if options["do_sample"] and options.get("temperature", 1):
        values["temperature"] = float(options.get("temperature", 1))
        values |= {key: options[key] for key in ("top_k", "top_p") if (options.get(key) or 0) > 0}  # 0 turns them off
    decoding = DecodingConfig(max_target_length=options["max_gen_toks"], **values)
    return decoding, tuple(text for text in options["until"] if text)


def _note(*notices: str) -> None:
    if is_first_rank():
        sys.stderr.writelines(f"note: {notice}\n" for notice in notices)
