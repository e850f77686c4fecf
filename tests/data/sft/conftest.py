"""A model for the tests of chats."""

import pytest

from tests.data.sft.chats import WITH_TOOLS
from tests.tuning import with_tokenizer


@pytest.fixture
def model(references, tmp_path):
    return with_tokenizer(references.folder("tied"), tmp_path / "model", WITH_TOOLS)
