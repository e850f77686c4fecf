"""Records whose keys in a stored file stay as they are when a field is renamed."""

from collections.abc import Mapping
from dataclasses import asdict, fields
from typing import Any, ClassVar, Self


class StoredRecord:
    """A base for dataclasses that checkpoints hold. `stored_keys` has each field's key, in the fields' order."""

    __dataclass_fields__: ClassVar[dict[str, Any]]
    stored_keys: ClassVar[tuple[str, ...]]

    def to_stored(self) -> dict[str, Any]:
        return dict(zip(self.stored_keys, asdict(self).values(), strict=True))

    @classmethod
    def from_stored(cls, stored: Mapping[str, Any]) -> Self:
        """Builds the record. A key that an earlier release did not write leaves its field at the default."""
        names = dict(zip(cls.stored_keys, (each.name for each in fields(cls)), strict=True))
        return cls(**{names[key]: value for key, value in stored.items()})
