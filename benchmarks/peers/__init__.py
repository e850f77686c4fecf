"""The transformers model under other libraries' parallelism, each set up for its best speed."""

from collections.abc import Callable

from benchmarks.peers.data_parallel import ddp, deepspeed_zero, fsdp2, single, transformers_ep
from benchmarks.peers.model_parallel import dtensor, pipelining
from benchmarks.peers.setup import Setup, Step

BUILDERS: dict[str, Callable[[Setup], Step]] = {
    "transformers": single,
    "transformers-ep": transformers_ep,
    "ddp": ddp,
    "fsdp2": fsdp2,
    "deepspeed": deepspeed_zero,
    "dtensor": dtensor,
    "pipelining": pipelining,
}
