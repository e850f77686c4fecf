"""Keeps the pieces of a T5's SentencePiece model that a text uses, and writes the two files that --keep-tokens needs.

python examples/trim_vocabulary.py google-t5/t5-small corpus.jsonl trimmed
"""

import json
import sys
from pathlib import Path

import sentencepiece
from sentencepiece.sentencepiece_model_pb2 import ModelProto

from megatron_lite.config.reading import ReadingConfig
from megatron_lite.data.pretrain.span_corruption import named_sentinels
from megatron_lite.data.readers.reader import RecordReader
from megatron_lite.data.tokenizers.files import find_main_file
from megatron_lite.data.tokenizers.tokenizer import load_tokenizer
from megatron_lite.utils.errors import exiting_on_mistakes


def trim(model_name: str, corpus: str, folder: Path) -> None:
    file = find_main_file(model_name, "SentencePieceTokenizer")
    encoder, model = sentencepiece.SentencePieceProcessor(str(file)), ModelProto.FromString(file.read_bytes())
    texts = RecordReader([corpus], "the corpus", ["text"], "the key text", ReadingConfig()).texts()
    used = {token for (text,) in texts for token in encoder.encode(text)}
    sentinels = named_sentinels(load_tokenizer(model_name))
    # Single characters stay too, so that text outside the corpus can still be spelled.
    kept = [
        number
        for number, piece in enumerate(model.pieces)
        if number not in sentinels and (number in used or piece.type != piece.NORMAL or len(piece.piece) == 1)
    ]
    pieces = [model.pieces[number] for number in kept]
    del model.pieces[:]
    model.pieces.extend(pieces)
    for number in reversed(range(len(sentinels))):
        model.pieces.add(piece=f"<extra_id_{number}>", type=ModelProto.SentencePiece.USER_DEFINED)
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "spiece.model").write_bytes(model.SerializeToString())
    (folder / "keep_tokens.json").write_text(json.dumps(kept + sentinels[::-1]))
    print(f"Wrote {len(model.pieces):,} tokens to {folder}/spiece.model and keep_tokens.json")


if __name__ == "__main__":
    if len(sys.argv) != 4:
        sys.exit(__doc__)
    with exiting_on_mistakes():
        trim(sys.argv[1], sys.argv[2], Path(sys.argv[3]))
