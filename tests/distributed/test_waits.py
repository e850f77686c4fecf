"""Whom a hung job waits for, and what a GPU's stream is waiting in while its host runs ahead."""

import re

import pytest
import torch

from megatron_lite.distributed.async_work import AsyncWork
from megatron_lite.distributed.hang import RankReport, describe_hang, pack_ranks, silent_ranks
from megatron_lite.distributed.waits import WaitLog

pytestmark = pytest.mark.quick


class Stream:
    """Events that a device reaches only when the test says so, one each millisecond."""

    def __init__(self):
        self.recorded, self.reached = 0, 0

    def event(self, enable_timing):
        return Event(self)


class Event:
    def __init__(self, stream):
        self.stream = stream

    def record(self):
        self.stream.recorded += 1
        self.place = self.stream.recorded

    def query(self):
        return self.place <= self.stream.reached

    def elapsed_time(self, end):
        assert end.query()
        return end.place - self.place


def test_the_device_and_not_the_host_says_where_a_rank_stands(monkeypatch):
    stream = Stream()
    monkeypatch.setattr(torch.cuda, "Event", stream.event)
    waits = WaitLog(torch.device("cuda"))
    for name in ("first", "second"):
        waits.watch(AsyncWork(), name, (0, 1)).wait()
    seen = []
    for stream.reached in range(5):
        seen.append((getattr(waits.current(), "transfer", None), waits.seconds()))
    assert seen == [(None, 0), ("first", 0), (None, 0.001), ("second", 0.001), (None, 0.002)]


@pytest.mark.parametrize("ranks", [(5,), (3, 11, 19), (0, 1, 8, 9), tuple(range(7, 16384, 8))])
def test_a_report_holds_the_ranks_of_any_group(ranks):
    report = RankReport("host", 1, 1, "a send", pack_ranks(ranks))
    assert tuple(filter(report.waits_for, range(16384))) == ranks and len(report.ranks) <= 4


def reports(beat, world=16384):
    return [
        RankReport(f"node{rank // 8}", beat, 7, "an all-reduce over world", [(0, world, 1)], [("a.py", 1, "step")])
        for rank in range(world)
    ]


def test_a_silent_machine_among_thousands_gets_a_short_message():
    earlier, later = reports(beat=1), reports(beat=5)
    later[800:808] = earlier[800:808]
    message = describe_hang(earlier, later, "It hangs")
    assert "Rank 800 on node100 is late. So are ranks 801, " in message and len(message) < 500
    assert "Ranks 0, 1, 2, 3, 4, 5, 6, 7 and 16,368 more wait for it in an all-reduce over world" in message


def test_no_rank_is_blamed_if_all_wait():
    message = describe_hang(reports(beat=1, world=4), reports(beat=5, world=4), "It hangs")
    assert "Every rank waits for another" in message and "is late" not in message


def test_a_rank_that_is_still_starting_is_late_but_not_silent():
    earlier, later = ([*reports(beat, world=3), RankReport("slow-disk")] for beat in (1, 5))
    assert not silent_ranks(earlier, later)
    assert re.search("Rank 3 on slow-disk is late.* not finished starting", describe_hang(earlier, later, "It hangs"))
