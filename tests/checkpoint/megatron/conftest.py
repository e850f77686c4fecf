"""Checkpoints that megatron-core writes, once for all of these tests."""

import shutil
from pathlib import Path

import pytest

from tests.checkpoint.megatron.files import RANKS, write_cases
from tests.ranks import on_ranks


@pytest.fixture(scope="session")
def cases(tmp_path_factory):
    pytest.importorskip("megatron.core")  # a GPU machine may lack it
    folder = tmp_path_factory.mktemp("megatron")
    on_ranks(RANKS, write_cases, folder)
    return folder


@pytest.fixture
def copy_of(cases, tmp_path):
    return lambda case, kind="torch": Path(shutil.copytree(cases / case / kind, tmp_path / f"{case}-{kind}"))
