"""Small inputs that the data tests share."""

import io
import json
from collections.abc import Iterable, Sequence
from contextlib import contextmanager
from pathlib import Path

import numpy as np
import sentencepiece
from hypothesis import settings

from megatron_lite.config.preprocess import PreprocessConfig
from megatron_lite.data.indexed.dataset import HEADER, IndexedDataset
from megatron_lite.data.indexed.preprocess import preprocess
from megatron_lite.data.indexed.writer import DatasetWriter, explain_write_errors

seeded = settings(derandomize=True, deadline=None, max_examples=50, database=None)

TEXTS = [
    "the quick brown fox jumps over the lazy dog",
    "pack my box with five dozen liquor jugs",
    "  a café, two  spaces\nand a second line ",
    "how vexingly quick daft zebras jump 1234",
]
WORDS = {"<unk>": 0, "</s>": 1, "a": 2, "b": 3, "c": 4, "<s>": 5}


def write_corpus(prefix: Path, documents: Sequence[Sequence[int]], vocab_size: int = 60_000) -> str:
    with write_dataset(prefix, vocab_size) as builder:
        builder.add(documents)
    return str(prefix)


def write_lengths(prefix: str | Path, lengths: np.ndarray) -> str:
    """Documents of these lengths, whose ids count up. It is quick for millions, and overwrites files in place."""
    ends = 2 * np.cumsum(lengths, dtype=np.int64)
    with open(f"{prefix}.idx", "wb") as index:
        index.write(HEADER.pack(b"MMIDIDX\0\0", 1, 8, len(lengths), len(lengths) + 1))
        for array in (lengths.astype(np.int32), ends - 2 * lengths, np.arange(len(lengths) + 1)):
            array.tofile(index)
    (np.arange(lengths.sum()) % 59_999).astype(np.uint16).tofile(f"{prefix}.bin")
    return str(prefix)


def read_corpus(prefix: str | Path) -> list[list[int]]:
    corpus = IndexedDataset(prefix)
    return [corpus[document].tolist() for document in range(len(corpus))]


def corpus_bytes(prefix: str | Path) -> list[bytes]:
    return [Path(f"{prefix}.{extension}").read_bytes() for extension in ("bin", "idx")]


def numbered_documents(lengths: Iterable[int], first: int = 0) -> list[list[int]]:
    """No id occurs twice, so a token tells where it came from."""
    documents = []
    for length in lengths:
        documents.append(list(range(first, first + length)))
        first += length
    return documents


def write_texts(path: Path, texts: Iterable[str]) -> Path:
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text("".join(json.dumps({"text": text}) + "\n" for text in texts))
    return path


def write_word_tokenizer(folder: Path, vocabulary: dict[str, int] = WORDS, add_bos: bool = False) -> Path:
    """A tokenizer.json with one token a word, so that a test can spell out the ids that it expects."""
    text, bos = {"Sequence": {"id": "A", "type_id": 0}}, {"SpecialToken": {"id": "<s>", "type_id": 0}}
    template = {
        "type": "TemplateProcessing",
        "single": [bos, text],
        "pair": [bos, text, {"Sequence": {"id": "B", "type_id": 0}}],
        "special_tokens": {"<s>": {"id": "<s>", "ids": [WORDS["<s>"]], "tokens": ["<s>"]}},
    }
    description = {
        "version": "1.0",
        "added_tokens": [],
        "pre_tokenizer": {"type": "WhitespaceSplit"},
        "post_processor": template if add_bos else None,
        "model": {"type": "WordLevel", "vocab": vocabulary, "unk_token": "<unk>"},
    }
    folder.mkdir(exist_ok=True)
    (folder / "tokenizer.json").write_text(json.dumps(description))
    return folder


def write_pieces(folder: Path, **options) -> None:
    """Trains a SentencePiece model, as tokenizer.model."""
    with io.BytesIO() as model:
        sentencepiece.SentencePieceTrainer.train(
            sentence_iterator=iter(TEXTS), model_writer=model, minloglevel=2, **options
        )
        (folder / "tokenizer.model").write_bytes(model.getvalue())


def many_words(stem: str = "w") -> dict[str, int]:
    """A vocabulary that is large enough to be told from another."""
    return WORDS | {f"{stem}{number}": number for number in range(len(WORDS), 1000)}


def tokenize(folder: Path, name: str, texts: Iterable[str], vocabulary: dict[str, int] = WORDS, **flags) -> str:
    """A corpus with its sidecar. The tokenizer is in the folder `name`-tokenizer."""
    source, tokenizer = write_texts(folder / f"{name}.jsonl", texts), folder / f"{name}-tokenizer"
    flags = {"append_eod": True, "tokenizer": str(write_word_tokenizer(tokenizer, vocabulary))} | flags
    return preprocess(PreprocessConfig(input=(str(source),), output_prefix=str(folder / name), **flags))[0].prefix


@contextmanager
def write_dataset(prefix, vocab_size):
    with explain_write_errors(prefix), DatasetWriter(prefix, vocab_size) as writer:
        yield writer.start()
        writer.finish()
        writer.publish()
