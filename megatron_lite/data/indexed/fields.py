"""Records to token ids and a loss mask, by the field language."""

from collections.abc import Sequence

from megatron_lite.config.fields import BOS, EOS, Element, FieldsConfig, parse_fields
from megatron_lite.data.readers.record import BadRecord, Record
from megatron_lite.data.tokenizers.tokenizer import Tokenizer
from megatron_lite.utils.errors import UserError, require

Part = tuple[str | int, bool]  # a text or one token, and whether it carries loss


def keys_of(config: FieldsConfig) -> list[str]:
    """Those that every record must have."""
    if config.fields is None:
        return []
    return list(dict.fromkeys(key for each in parse_fields(config.fields) if not each.is_token for key in each.keys))


class FieldEncoder:
    def __init__(self, config: FieldsConfig, tokenizer: Tokenizer) -> None:
        self._config, self._tokenizer = config, tokenizer
        self._elements = None if config.fields is None else parse_fields(config.fields)
        self._before = [self._token(BOS, False)] if config.add_bos_token and tokenizer.bos_id is not None else []
        self._after = [self._token(EOS, True)] if config.add_eos_token else []

    def parts(self, record: Record) -> list[Part]:
        parts: list[Part] = []
        for element in self._elements or self._own_elements(record):
            if element.is_token:
                parts.append(self._token(element.keys[0], element.has_loss))
            else:
                text = self._config.subfield_separator.join(record.text(key, "--fields") for key in element.keys)
                parts.append((text if parts else self._config.prepend_text + text, element.has_loss))
        return parts

    def encode(self, records: Sequence[Sequence[Part]]) -> tuple[list[list[int]], list[list[int]]]:
        """Each record's ids and mask. Both are empty without text. No token spans two elements."""
        texts = [content for parts in records for content, _ in parts if isinstance(content, str)]
        encoded = iter(self._tokenizer.encode_batch(texts, add_special_tokens=False))
        documents, masks = [], []
        for parts in records:
            whole = [*self._before, *parts, *self._after]
            runs = [(next(encoded) if isinstance(content, str) else [content], loss) for content, loss in whole]
            has_text = any(ids and isinstance(content, str) for (ids, _), (content, _) in zip(runs, whole, strict=True))
            documents.append([token for ids, _ in runs for token in ids] if has_text else [])
            masks.append([int(has_loss) for ids, has_loss in runs for _ in ids] if has_text else [])
        return documents, masks

    def _own_elements(self, record: Record) -> list[Element]:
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
