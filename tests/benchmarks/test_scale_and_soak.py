"""The benchmarks of large worlds and of kills, at sizes that take seconds."""

import subprocess
import sys

from tests.commands import ROOT


def benchmark(name, *arguments):
    result = subprocess.run(
        [sys.executable, "-m", f"benchmarks.{name}", *arguments], cwd=ROOT, capture_output=True, text=True
    )
    assert result.returncode == 0, result.stderr
    return result.stdout


def test_the_pieces_of_two_thousand_ranks_make_a_checkpoint_of_a_thousand_files():
    table = benchmark("scale", "--worlds", "2048", "--flags", "--model llama3-8b --num-layers 2 --tp 2 --pp 2")
    assert [(row.split()[1], row.split()[-3]) for row in table.splitlines()[1:]] == [("1024", "1026"), ("0", "1026")]


def test_a_short_soak_loses_nothing():
    assert "equal an unbroken run's bit for bit" in benchmark("soak", "--kills", "4", "--flags", "--pp 2")
