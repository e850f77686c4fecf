"""What a rank makes, sends and reads does not grow with the world."""

import pytest
import torch.distributed as dist

from megatron_lite.checkpoint import piece_table
from megatron_lite.checkpoint.loading import open_model
from megatron_lite.config.layout import LayoutConfig
from megatron_lite.distributed.mesh import Mesh
from megatron_lite.rehearsal.world import rehearsed_rank
from tests.commands import SMALL, pretrain
from tests.rehearsal.rehearsing import rehearse


@pytest.mark.quick
def test_a_rank_makes_only_its_own_groups_and_asks_nobody():
    with rehearsed_rank(9000, 16384) as (world, device):
        counts = device.start_counting()
        mesh = Mesh.create(world, LayoutConfig(tp=8, pp=16, dp=128, zero_shard_size=32))
        pairs = mesh.connect_stages([7, 9])
        assert dist.get_pg_count() <= 7 and not counts.waits
        groups = (mesh.tp, mesh.dp_cp, mesh.dp_shard, mesh.dp_replicate, *pairs.values())
        assert [tuple(dist.get_process_group_ranks(each.process_group)) for each in groups] == [
            each.ranks for each in groups
        ]
    assert [each.size for each in groups] == [8, 128, 32, 4, 2, 2]


def test_the_exchange_that_ends_a_step_stays_small():
    flags = "--model llama3-8b --num-layers 1 --seq-length 128 --no-compile --tp 8"
    small, large = (rehearse(f"{flags} --dp {dp}", steps=1)[0].counts.sent["world"] for dp in (8, 2048))
    assert 0 < large < 1.1 * small


def test_the_index_has_no_pieces_and_a_reader_fetches_only_its_tensors_rows(tmp_path, monkeypatch):
    sizes = []
    for dp in (1, 4):
        pretrain(f"{SMALL} --mock-data --vocab-size 64 --train-iters 1 --dp {dp} --save {tmp_path}/{dp}")
        sizes.append(next((tmp_path / str(dp)).glob("*/index.json")).stat().st_size)
    assert sizes[1] < 1.1 * sizes[0]
    reads, read_numbers = [], piece_table.read_numbers
    monkeypatch.setattr(piece_table, "read_numbers", lambda *given: reads.append(given) or read_numbers(*given))
    open_model(str(tmp_path / "4")).weights.read("lm_head.weight", range(1))
    assert [(path.name, count) for path, _, count, _ in reads] == [("pieces.bin", 4 * 6), ("shard-00000.bin", 24)]
