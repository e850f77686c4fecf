"""Measures what starting, saving and loading cost one rank of a 405B model, in worlds of any size.

The rank runs in a process of its own, on a fake process group and tensors without storage, with a real store. So the
figures are of all that it computes and looks up, and not of moving weights or of NCCL's connections.
"""

import argparse
import multiprocessing
import os
import shlex
import socket
import tempfile
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ProcessPoolExecutor
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist

from megatron_lite.checkpoint.native import INDEX, write_index
from megatron_lite.checkpoint.piece_table import TABLE, PieceTable, TabledTensor, shard_name
from megatron_lite.checkpoint.run_folder import step_folder
from megatron_lite.checkpoint.stored_model import Extent
from megatron_lite.checkpoint.writers import Writers, byte_count
from megatron_lite.cli.pretrain_llama import plan
from megatron_lite.config.resolve import Environment
from megatron_lite.config.run import micro_batch_count
from megatron_lite.distributed.device import peak_memory_mib
from megatron_lite.distributed.mesh import Group, World
from megatron_lite.pipeline.schedules import training_schedule
from megatron_lite.pipeline.simulator import rank_program
from megatron_lite.planning.auto_layout import with_planned_layout
from megatron_lite.rehearsal.world import rehearsed_rank
from megatron_lite.sharding.parameters import WEIGHT, Slice
from megatron_lite.training.banner import describe_job
from megatron_lite.training.engine import TrainEngine
from megatron_lite.training.job import Job
from megatron_lite.utils.errors import exiting_on_mistakes
from megatron_lite.utils.ranges import split_range

_JOB = "--model llama3.1-405b --seq-length 8192 --global-batch-size 2048 --train-tokens 15000000000000 --mock-data"
_LOOPBACK = "127.0.0.1"
_CPU = torch.device("cpu")
_PHASES = ("start", "first save", "save", "load")

Costs = dict[str, tuple[float, float]]  # by phase: seconds, and the process's peak MiB so far


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--worlds", type=int, nargs="+", default=[64, 1024, 16384])
    parser.add_argument("--flags", default="--tp 8 --pp 8 --virtual-stages 8", help="The layout, and any other flags.")
    given = parser.parse_args()
    columns = "".join(f"{phase + ' s':>14}{'MiB':>6}" for phase in _PHASES)
    print(f" world   rank{columns}  files  index MB  table MB")
    for size in given.worlds:
        with tempfile.TemporaryDirectory() as scratch:
            _measure_world(shlex.split(f"{_JOB} {given.flags}"), size, Path(scratch))


def _measure_world(flags: list[str], size: int, run: Path) -> None:
    listener = socket.create_server((_LOOPBACK, 0))
    port = listener.getsockname()[1]
    store = dist.TCPStore(_LOOPBACK, port, is_master=True, wait_for_workers=False, master_listen_fd=listener.detach())
    job = _plan(flags, size)
    # The first TP rank of a stage holds the most. Rank 0 comes last, as it needs all others' reports.
    ranks = [size - size // job.settings.layout.pp or 1, 0]
    for rank, parts in _parts_of_all_ranks(job):
        if rank not in ranks:
            writers = _writers(rank, size, store)
            _report(writers, writers.join(parts).offset, parts)
    costs = {rank: _in_new_process(_start_and_save, flags, rank, size, port, run) for rank in ranks}
    folder = step_folder(run, 1)
    megabytes = "".join(f"{(folder / name).stat().st_size / 1e6:10.1f}" for name in (INDEX, TABLE))
    for rank in ranks:
        costs[rank] |= _in_new_process(_load, [*flags, "--load", str(run)], rank, size)
        figures = "".join(f"{costs[rank][phase][0]:14.2f}{costs[rank][phase][1]:6.0f}" for phase in _PHASES)
        print(f"{size:6}{rank:7}{figures}{len(os.listdir(folder)):7}{megabytes}", flush=True)


def _start_and_save(flags: list[str], rank: int, size: int, port: int, run: Path) -> Costs:
    """Measures the start, the work that is done once for all saves, and that of each."""
    costs: Costs = {}
    os.environ.update(RANK=str(rank), WORLD_SIZE=str(size))
    with rehearsed_rank(rank, size) as (world, _):
        with _measuring(costs, "start"):
            job = _plan(flags, size)
            job.signature()
            engine = _start(job, world)
        with _measuring(costs, "first save"):
            writers = _writers(rank, size, dist.TCPStore(_LOOPBACK, port))
            manifest = writers.join(_parts(engine))
            table = PieceTable.of(writers.take_manifests()) if rank == 0 else None
        with _measuring(costs, "save"):
            _report(writers, manifest.offset, _parts(engine))
            if table:
                _write_checkpoint(job, step_folder(run, 1), table, writers.extents(1))
    return costs


def _load(flags: list[str], rank: int, size: int) -> Costs:
    """Measures the planning of a resume, and the search for each piece that this rank would read."""
    costs: Costs = {}
    os.environ.update(RANK=str(rank), WORLD_SIZE=str(size))
    with rehearsed_rank(rank, size) as (world, _):
        engine = _plan(flags[:-2], size).build_engine(world)
        owned = [part for shard in engine.zero.shards for part, _ in shard.plan.slices(shard.owned)]
    with _measuring(costs, "load"):
        job = _plan(flags, size)
        job.signature()
        assert job.load_plan.stored is not None
        for stored in job.load_plan.stored.tensors.values():
            for part in owned:
                tensor = stored.tensors[part.tensor.name]
                assert isinstance(tensor, TabledTensor) and tensor.overlapping(part.box)
    return costs


def _plan(flags: list[str], size: int) -> Job:
    return with_planned_layout(plan(flags, Path(), Environment(size, has_gpu=True)))


def _start(job: Job, world: World) -> TrainEngine:
    engine, layout = job.build_engine(world), job.settings.layout
    describe_job(job, engine.partition, job.open_data())
    count = micro_batch_count(job.batch_sizes.full, job.settings.run.micro_batch_size, layout.replicas)
    schedule = training_schedule(layout.schedule, layout.pp, layout.stages, count)
    rank_program(schedule, engine.partition.costs(), engine.mesh.pp.rank, check=engine.mesh.pp.rank == 0)
    return engine


def _parts(engine: TrainEngine) -> list[tuple[str, Slice]]:
    return [(name, part) for name, part, _ in engine.zero.checkpoint_pieces(with_optimizer=True, with_frozen=True)]


def _parts_of_all_ranks(job: Job) -> Iterator[tuple[int, list[tuple[str, Slice]]]]:
    """Builds one replica's engines. The others' ranks hold other runs of the same buckets."""
    layout = job.settings.layout
    for pp in range(layout.pp):
        for tp in range(layout.tp):
            with rehearsed_rank(pp * layout.world_size // layout.pp + tp, layout.world_size) as (world, _):
                engine = job.build_engine(world)
            plans = [bucket.plan for bucket in engine.zero.buckets if bucket.plan.is_first_replica]
            for place, rank in enumerate(engine.mesh.dp_cp.ranks):
                spans = [(each, split_range(each.size, layout.dp_shard, place)) for each in plans]
                parts = [part for each, span in spans if place < layout.dp_shard for part, _ in each.slices(span)]
                yield rank, [(name, part) for name in (WEIGHT, *job.optimizer_class.state_names) for part in parts]


def _writers(rank: int, size: int, store: dist.Store) -> Writers:
    return Writers(World(_CPU, Group(tuple(range(size)), rank), store=store), job="benchmark")


def _report(writers: Writers, offset: int, parts: list[tuple[str, Slice]]) -> None:
    writers.report(1, Extent(offset, byte_count(parts), crc32=2**32 - 1) if parts else None)


def _write_checkpoint(job: Job, folder: Path, table: PieceTable, extents: list[tuple[int, Extent]]) -> None:
    """The shards are holes, which take no room on the disk."""
    folder.mkdir()
    progress = {"step": 1, "consumed_samples": job.batch_sizes.full, "updates": 1}
    state = {"progress": progress, "schedule": job.schedule.to_stored(), "data": job.data_identity}
    for name, size in {shard_name(file): extent.offset + extent.size for file, extent in sorted(extents)}.items():
        with (folder / name).open("wb") as file:
            file.truncate(size)
    write_index(folder, table, extents, job.record, {}, state)


@contextmanager
def _measuring(costs: Costs, phase: str) -> Iterator[None]:
    started = time.perf_counter()
    yield
    costs[phase] = time.perf_counter() - started, peak_memory_mib(_CPU)


def _in_new_process(function: Callable[..., Costs], *arguments: Any) -> Costs:
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
        return process.submit(function, *arguments).result()


if __name__ == "__main__":
    with exiting_on_mistakes():
        main()
