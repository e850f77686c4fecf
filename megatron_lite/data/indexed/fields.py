"""Encoding records into token ids and a loss mask, as --fields describes."""

from collections.abc import Sequence

from megatron_lite.config.fields import BOS, EOS, Element, FieldsConfig, parse_fields
from megatron_lite.data.readers.record import BadRecord, Record
from megatron_lite.data.tokenizers.tokenizer import Tokenizer
from megatron_lite.utils.errors import UserError, require

Part = tuple[str | int, bool]  # a text or one token, and whether it carries loss


def keys_of(config: FieldsConfig) -> list[str]:
    """Returns the keys that every record must have."""
    if config.fields is None:
        return []
    text_elements = [element for element in parse_fields(config.fields) if not element.is_token]
    return list(dict.fromkeys(key for element in text_elements for key in element.keys))


class FieldEncoder:
    def __init__(self, config: FieldsConfig, tokenizer: Tokenizer) -> None:
        self._config, self._tokenizer = config, tokenizer
        self._elements = None if config.fields is None else parse_fields(config.fields)
        self._before = [self._token(BOS, False)] if config.add_bos_token and tokenizer.bos_id is not None else []
        self._after = [self._token(EOS, True)] if config.add_eos_token else []

    def parts(self, record: Record) -> list[Part]:
        parts: list[Part] = []
        for element in self._elements or self._elements_from_record(record):
            if element.is_token:
                parts.append(self._token(element.keys[0], element.has_loss))
            else:
                text = self._config.subfield_separator.join(record.text(key, "--fields") for key in element.keys)
                parts.append((text if parts else self._config.prepend_text + text, element.has_loss))
        return parts

    def encode(self, records: Sequence[Sequence[Part]]) -> tuple[list[list[int]], list[list[int]]]:
        """Returns each record's ids and mask, which are empty if it has no text. No token spans two elements."""
        texts = [content for parts in records for content, _ in parts if isinstance(content, str)]
        encoded = iter(self._tokenizer.encode_batch(texts, add_special_tokens=False))
        documents, masks = [], []
        for parts in records:
            document: list[int] = []
            mask: list[int] = []
            has_text = False
            for content, has_loss in (*self._before, *parts, *self._after):
                ids = next(encoded) if isinstance(content, str) else [content]
                if ids and isinstance(content, str):
                    has_text = True
                document.extend(ids)
                mask.extend([int(has_loss)] * len(ids))
            documents.append(document if has_text else [])
            masks.append(mask if has_text else [])
        return documents, masks

    def _elements_from_record(self, record: Record) -> list[Element]:
        fields = record.text(self._config.fields_from_example or "", "--fields-from-example")
        try:
            return parse_fields(fields, record.where)
        except UserError as error:
            raise BadRecord(str(error)) from None

    def _token(self, name: str, has_loss: bool) -> Part:
        token = self._tokenizer.bos_id if name == BOS else self._tokenizer.eos_id
        require(
            token is not None, f"The tokenizer has no {name} token. Take it out of --fields, or see --no-add-eos-token."
        )
        return token or 0, has_loss
