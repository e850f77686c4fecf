"""A small corpus that needs no download: the help topics that come with Python, and a tokenizer trained on them."""

import io
import json
import re
from pathlib import Path
from pydoc_data.topics import topics

import sentencepiece

from megatron_lite.config.preprocess import PreprocessConfig
from megatron_lite.data.indexed.preprocess import preprocess

SAMPLE_VOCAB_SIZE = 1024


def build_sample(folder: Path) -> tuple[str, str]:
    """Writes the text, the tokenizer and the token files into a folder. Returns the data prefix and the tokenizer."""
    folder.mkdir(parents=True, exist_ok=True)
    text_path, tokenizer_path = folder / "sample.jsonl", folder / "tokenizer.model"
    paragraphs = _paragraphs()
    text_path.write_text("".join(json.dumps({"text": paragraph}) + "\n" for paragraph in paragraphs))
    tokenizer_path.write_bytes(_train_tokenizer(paragraphs))
    config = PreprocessConfig(
        input=(str(text_path),), output_prefix=str(folder / "sample"), tokenizer=str(tokenizer_path), append_eod=True
    )
    (output,) = preprocess(config)
    return output.prefix, str(tokenizer_path)


def _paragraphs() -> list[str]:
    """Returns each paragraph once, as topics overlap and validation must not repeat the training text."""
    paragraphs = (" ".join(part.split()) for name in sorted(topics) for part in re.split(r"\n\s*\n", topics[name]))
    return list(dict.fromkeys(paragraph for paragraph in paragraphs if paragraph))


def _train_tokenizer(paragraphs: list[str]) -> bytes:
    model = io.BytesIO()
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter(paragraphs),
        model_writer=model,
        model_type="bpe",
        vocab_size=SAMPLE_VOCAB_SIZE,
        character_coverage=1.0,
        num_threads=1,
        minloglevel=2,
    )
    return model.getvalue()
