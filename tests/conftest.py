import os
from contextlib import suppress

import pytest
import torch

from tests.startup import sitecustomize

# Tests share the cores with ranks and with each other, and threads that spin for a busy core are ten times as slow.
os.environ.setdefault("OMP_NUM_THREADS", "1")
torch.set_num_threads(1)
if torch.version.cuda is None:
    # Or each rank that compiles starts a pool of processes, which import torch and serve only a GPU's kernels.
    os.environ.setdefault("TORCHINDUCTOR_COMPILE_THREADS", "1")
    # Scalar kernels build a quarter sooner, and fuse the same operators. zero/test_engines.py runs vector ones.
    os.environ.setdefault("TORCHINDUCTOR_VEC_ISA_OK", "0")
# A send wakes gloo's socket thread, which would preempt the sender and then spin on the lock that the sender holds.
# Under this policy, which ranks inherit, a thread that wakes waits for its turn.
with suppress(OSError):  # sandboxes such as gVisor have only the default policy
    os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))
os.environ["PYTHONPATH"] = os.pathsep.join(
    filter(None, [os.getenv("PYTHONPATH"), os.path.dirname(sitecustomize.__file__)])
)


def pytest_addoption(parser):
    parser.addoption("--combinations", type=int, default=6, help="how many random jobs test_combinations.py draws")


def pytest_generate_tests(metafunc):
    if "combination_seed" in metafunc.fixturenames:
        metafunc.parametrize("combination_seed", range(metafunc.config.getoption("combinations")))


def pytest_collection_modifyitems(items):
    for item in items:
        if item.get_closest_marker("gpu") and not torch.cuda.is_available():  # ranks share a card where they must
            item.add_marker(pytest.mark.skip(reason="needs a CUDA device"))


@pytest.fixture(scope="session")
def references(tmp_path_factory):
    from tests.reference import References

    return References(tmp_path_factory.mktemp("references"))


@pytest.fixture(scope="session")
def corpus(tmp_path_factory):
    """Flags for the built-in sample."""
    from megatron_lite.data.pretrain.builtin_sample import build_sample

    prefix, tokenizer = build_sample(tmp_path_factory.mktemp("corpus"))
    return f"--data-path {prefix} --tokenizer {tokenizer}"


@pytest.fixture(scope="session", autouse=True)
def _fork_server(request):
    """Every rank of the session is forked from one server, whose first job decides what it has imported."""
    if any(item.path.parent.name != "data" for item in request.session.items):
        from tests.ranks import on_ranks

        on_ranks(2, id)
