"""PREFIX.meta, a small JSON file that says which tokenizer made a pair of token files. It is optional."""

import hashlib
import json
import os
from collections.abc import Mapping
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Self

from megatron_lite.data.tokenizers.tokenizer import Tokenizer
from megatron_lite.utils.errors import UserError

# Spread over small and large vocabularies, and above the single bytes that unrelated tokenizers share.
_PROBE_IDS = [int(1.5**power) for power in range(14, 31)]


@dataclass(frozen=True)
class TokenizerIdentity:
    """A record of what a tokenizer's ids mean, wherever its files are and whichever library reads them."""

    name: str
    vocab_size: int
    digest: str  # of the whole vocabulary
    probes: Mapping[str, str]  # a few tokens by id, which tell another tokenizer from an edited one

    @classmethod
    def of(cls, tokenizer: Tokenizer, probes_all: bool = False) -> Self:
        """Returns a tokenizer's identity.

        With `probes_all` it is too large to store, but tells even the smallest vocabularies apart.
        """
        tokens = {number: token for token, number in sorted(tokenizer.vocabulary.items())}
        digest = hashlib.sha256(json.dumps([tokens.get(number) for number in range(tokenizer.vocab_size)]).encode())
        probed = _PROBE_IDS
        if probes_all:
            probed = [number for number in sorted(tokens) if len(tokens[number]) > 1 and tokens[number][:3] != "<0x"]
        probes = {str(number): tokens[number] for number in probed if number in tokens}
        return cls(tokenizer.name, tokenizer.vocab_size, digest.hexdigest()[:16], probes)

    def compare(self, other: Self, context: str) -> str | None:
        """Refuses an unrelated tokenizer.

        Returns a notice for one with added or renamed tokens, as chat models have.
        """
        if self.digest == other.digest:
            return None
        shared = [number for number in self.probes if number in other.probes]
        differing = [number for number in shared if self.probes[number] != other.probes[number]]
        if 2 * len(differing) > len(shared):
            number = differing[-1]
            raise UserError(
                f"{context}: id {number} is {self.probes[number]!r} in the first and {other.probes[number]!r} in the "
                "second. Use one tokenizer throughout, and preprocess the text again if need be."
            )
        return f"{context}. Their vocabularies differ, with {self.vocab_size:,} and {other.vocab_size:,} tokens."


@dataclass(frozen=True)
class DatasetMeta:
    tokenizer: TokenizerIdentity
    eod_id: int | None  # the token that ends every document, if there is one
    has_loss_mask: bool = False


def meta_path(prefix: str | Path) -> Path:
    # Not .json, or preprocessing a folder into itself would read it as input the next time.
    return Path(f"{prefix}.meta")


def write_meta(prefix: str | Path, meta: DatasetMeta) -> None:
    with meta_path(prefix).open("w") as file:
        print(json.dumps(asdict(meta) | {"file_sizes": _file_sizes(prefix)}, indent=1), file=file, flush=True)
        os.fsync(file)


def read_meta(prefix: str | Path) -> DatasetMeta | None:
    """Returns a corpus's metadata, or None if it has none or another program has since replaced the token files."""
    path = meta_path(prefix)
    try:
        stored = json.loads(path.read_bytes())
        if stored["file_sizes"] != _file_sizes(prefix):
            return None
        about, eod_id = stored["tokenizer"], stored["eod_id"]
        identity = TokenizerIdentity(str(about["name"]), int(about["vocab_size"]), about["digest"], {**about["probes"]})
        return DatasetMeta(identity, None if eod_id is None else int(eod_id), bool(stored.get("has_loss_mask")))
    except FileNotFoundError:
        return None
    except (OSError, ValueError, LookupError, TypeError, OverflowError) as error:
        raise UserError(f"Cannot read {path}: {error!r}. Delete it; the token files work without it.") from None


def compare_tokenizers(metas: Mapping[str, DatasetMeta | None], tokenizer: Tokenizer | None = None) -> list[str]:
    """Checks corpora, by prefix, against a tokenizer or else against each other. Returns notices."""
    known = {prefix: meta.tokenizer for prefix, meta in metas.items() if meta}
    if not known:
        return []
    first = next(iter(known))
    wanted = TokenizerIdentity.of(tokenizer) if tokenizer else known[first]
    role = "--tokenizer is" if tokenizer else f"{first} with"
    one_of_each = {identity.digest: (prefix, identity) for prefix, identity in reversed(known.items())}
    notices = (
        identity.compare(wanted, f"{prefix} was made with the tokenizer {identity.name}, but {role} {wanted.name}")
        for prefix, identity in one_of_each.values()
    )
    return [notice for notice in notices if notice]


def _file_sizes(prefix: str | Path) -> list[int]:
    return [os.path.getsize(f"{prefix}.{extension}") for extension in ("bin", "idx")]
