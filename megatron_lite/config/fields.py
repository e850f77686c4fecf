"""The field language: which parts of a record make a document, and which of them carry loss."""

from dataclasses import dataclass

from megatron_lite.config.options import OptionGroup, flag_name, option
from megatron_lite.utils.errors import require

BOS, EOS = "<|bos|>", "<|eos|>"


@dataclass(frozen=True)
class Element:
    keys: tuple[str, ...]  # whose texts are joined; or just BOS or EOS
    has_loss: bool

    @property
    def is_token(self) -> bool:
        return self.keys in ((BOS,), (EOS,))


def parse_fields(fields: str, where: str = "--fields") -> list[Element]:
    elements = []
    for text in fields.split(","):
        is_bracketed = text.startswith("[") and text.endswith("]")
        keys = tuple((text[1:-1] if is_bracketed else text).split("+"))
        require(
            all(key and not set(key) & set("[]") and (len(keys) == 1 or key not in (BOS, EOS)) for key in keys),
            f"{where} has the element {text!r}. Each is KEY, KEY+KEY, {BOS} or {EOS}, in [brackets] if it has no loss.",
        )
        elements.append(Element(keys, not is_bracketed))
    return elements


@dataclass(frozen=True, kw_only=True)
class FieldsConfig(OptionGroup):
    """Fields of records."""

    fields: str | None = option(
        None,
        "The keys of a record that make a document, as in '[question+context],answer'. Those in brackets carry no "
        "loss.",
    )
    fields_from_example: str | None = option(None, "Read each record's own --fields from this key of it.")
    add_bos_token: bool = option(
        True, "Start a document of --fields with BOS, which has no loss, if the tokenizer has one."
    )
    add_eos_token: bool = option(True, "End a document of --fields with EOS, which has loss.")
    subfield_separator: str = option(" ", "The text that joins the two parts of KEY+KEY in --fields.")
    prepend_text: str = option("", "Put this before the first element of --fields, if that is text.")

    mutually_exclusive = (("fields", "fields_from_example"),)

    def check(self) -> None:
        super().check()
        if self.fields is not None:
            has_loss = self.add_eos_token or any(element.has_loss for element in parse_fields(self.fields))
            require(has_loss, f"--fields {self.fields} has no element with loss. Take one out of its brackets.")

    @property
    def uses_fields(self) -> bool:
        return self.fields is not None or self.fields_from_example is not None

    def require_fields_for_details(self) -> None:
        for name in ("add_bos_token", "add_eos_token", "subfield_separator", "prepend_text"):
            is_default = getattr(self, name) == getattr(FieldsConfig, name)
            require(is_default or self.uses_fields, f"{flag_name(name)} is a detail of --fields, which is not given.")
