"""Initial weights: numpy's as released, and the counter-based generator's on any device and under any layout."""

import hashlib
import math
from functools import partial

import pytest
import torch

from megatron_lite.config.layout import ComputeConfig
from megatron_lite.rehearsal.device import META, RehearsedDevice
from megatron_lite.sharding.boxes import Box
from megatron_lite.sharding.initialization import RandomWeights, random_bits
from megatron_lite.sharding.parameters import WEIGHT, LogicalTensor, Slice
from tests.commands import SMALL, column, pretrain, run, stored_state
from tests.ranks import assemble, build_engine, on_layout, own_pieces

CPU = torch.device("cpu")
MODEL, COUNTER = f"{SMALL} --vocab-size 1001", "--no-use-cpu-initialization"


def drawn(weights, shape, name="w", box=None, mean=0.0, std=1.0, device=CPU):
    part = Slice(LogicalTensor(name, shape, mean, std), box or Box.whole(shape))
    weights.read_into(out := torch.full(part.box.shape, torch.nan, device=device), part)
    return out


def split_mix(seed, draw):
    bits = (seed + (draw + 1) * 0x9E3779B97F4A7C15) % 2**64
    bits = (bits ^ bits >> 30) * 0xBF58476D1CE4E5B9 % 2**64
    bits = (bits ^ bits >> 27) * 0x94D049BB133111EB % 2**64
    return bits ^ bits >> 31


@pytest.mark.quick
def test_the_cpu_keeps_the_weights_of_release_0_1_0():
    weights = RandomWeights.for_job(1234, ComputeConfig().on_machine(has_gpu=False))
    values = drawn(weights, (300, 520), "model.embed_tokens.weight", mean=0.5, std=0.02)
    assert hashlib.sha256(values.numpy().tobytes()).hexdigest()[:16] == "0102043695e4bd49"  # the released code's


@pytest.mark.parametrize(
    ("has_gpu", "flag", "device"), [(True, None, "cuda"), (True, True, None), (False, False, "cpu")]
)
def test_the_flag_and_the_device_choose_the_generator(has_gpu, flag, device):
    compute = ComputeConfig(use_cpu_initialization=flag).on_machine(has_gpu)
    assert RandomWeights.for_job(0, compute).device == (device and torch.device(device))


@pytest.mark.parametrize("seed", [0, 2**63, 2**64 - 1])
def test_the_bits_are_split_mix_64s_also_beyond_32_bit_positions(seed):
    shape, box = (5, 2**20, 2**21), Box((3, 2**19, 7), (2, 2, 3))
    positions = [(i * 2**20 + j) * 2**21 + k for i in (3, 4) for j in (2**19, 2**19 + 1) for k in (7, 8, 9)]
    bits = random_bits(seed, shape, box, CPU).flatten().tolist()
    assert [each % 2**64 for each in bits] == [split_mix(seed, position) for position in positions]


@pytest.mark.parametrize(
    ("shape", "box"),
    [
        ((700, 301), Box((13, 5), (650, 211))),
        ((200_000,), Box((3,), (150_001,))),
        ((2, 3, 70_000), Box((1, 1, 9), (1, 2, 69_000))),
        ((4, 4), Box((2, 0), (0, 4))),
        ((), Box((), ())),
    ],
)
def test_a_box_equals_that_part_of_the_whole(shape, box):
    weights = RandomWeights(1, CPU)
    assert torch.equal(drawn(weights, shape, box=box), drawn(weights, shape)[box.within(Box.whole(shape))])


def test_the_values_are_normal():
    values = (drawn(RandomWeights(1, CPU), (2048, 1024), mean=3.0, std=0.5).double().flatten() - 3) / 0.5
    error = len(values) ** -0.5
    for power, expected, variance in ((1, 0, 1), (2, 1, 2), (3, 0, 15), (4, 3, 96)):
        assert values.pow(power).mean() == pytest.approx(expected, abs=4 * error * math.sqrt(variance))
    distance = torch.special.ndtr(values.sort().values) - torch.arange(len(values)) / len(values)
    assert distance.abs().max() < 1.95 * error  # Kolmogorov and Smirnov's bound for p = 0.001
    assert 4.5 < values.abs().max() < 6.8


def test_rows_columns_tensors_and_seeds_are_uncorrelated():
    size = 512
    values = drawn(RandomWeights(1, CPU), (size, size))
    for matrix in (values, values.T, values.abs(), values.T.abs()):
        assert (torch.corrcoef(matrix) - torch.eye(size)).abs().max() < 6 / math.sqrt(size)
    assert torch.linalg.matrix_norm(values, 2) < 1.02 * 2 * math.sqrt(size)  # any pattern of low rank would raise it
    others = [drawn(RandomWeights(2, CPU), (size, size)), drawn(RandomWeights(1, CPU), (size, size), "x")]
    others += [values.roll(1, 0), values.roll(1, 1)]
    others += [drawn(RandomWeights(1, CPU), (2**24, size), box=Box((2**23, 0), (size, size)))]  # 2^32 elements on
    correlations = torch.corrcoef(torch.stack([values, *others]).flatten(1))
    assert (correlations - torch.eye(len(correlations))).abs().max() < 4 / size


def initial_pieces(flags, world):
    return own_pieces(build_engine(flags, world)[0], WEIGHT)


def test_every_layout_starts_from_the_same_weights():
    def weights(flags):
        return assemble(on_layout(f"{MODEL} {flags}", initial_pieces))

    expected = weights(COUNTER)
    for layout in ("--tp 2 --pp 2", "--dp 3 --zero-stage 3 --offload"):
        torch.testing.assert_close(weights(f"{COUNTER} {layout}"), expected, rtol=0, atol=0)
    assert not torch.equal(weights("")["model.embed_tokens.weight"], expected["model.embed_tokens.weight"])


def test_training_and_verify_follow_the_flag(tmp_path):
    flags = f"{MODEL} --mock-data --train-iters 1"
    default, named, counter = (
        column(pretrain(f"{flags} {choice}", tmp_path / str(number)), "loss")
        for number, choice in enumerate(("", "--use-cpu-initialization", COUNTER))
    )
    assert default == named != counter
    run("verify", f"{MODEL} --tp 2 {COUNTER}")  # it fails if the reference has other weights


def test_the_routers_of_an_upcycled_model_follow_the_flag(tmp_path):
    pretrain(f"{MODEL} --mock-data --train-iters 1 --save {tmp_path}/dense")
    upcycling = f"--load {tmp_path}/dense --moe-use-upcycling --num-experts 4 --init-method-std 0.2"
    pretrain(f"--device cpu --seq-length 16 --mock-data --train-iters 0 {upcycling} {COUNTER} --save {tmp_path}/moe")
    name = "model.layers.0.mlp.gate.weight"
    expected = drawn(RandomWeights(1234, CPU), (4, 24), name, std=0.2)
    assert torch.equal(stored_state(tmp_path / "moe")[WEIGHT, name], expected)


def test_a_gpu_draws_without_the_host_in_bounded_memory_and_few_launches():
    tensor = LogicalTensor("embedding", (128_256, 16_384), init_std=0.02)
    with RehearsedDevice() as device:
        out = torch.empty(tensor.shape, device=META)
        counts = device.start_counting()
        RandomWeights(0, META).read_into(out, tensor.whole())
    assert not counts.waits and not counts.sent
    assert out.nbytes < counts.peak_memory < out.nbytes + 300 * 2**20
    assert 0 < counts.launches.total() < out.numel() / 200_000


def test_offloaded_weights_are_drawn_on_the_gpu_too():
    with RehearsedDevice() as device:
        out = drawn(RandomWeights(0, META), (100, 100))
    assert device.counts.sent["host"] == out.nbytes


@pytest.mark.gpu
def test_a_gpu_gives_the_cpus_values():
    gpu, shape, box = torch.device("cuda"), (2**21, 2**13), Box((2**20, 5), (3000, 4000))
    assert torch.equal(random_bits(2**64 - 5, shape, box, gpu).cpu(), random_bits(2**64 - 5, shape, box, CPU))
    draw = partial(drawn, shape=shape, box=box)
    on_gpu = draw(RandomWeights(7, gpu), device=gpu).cpu()
    assert torch.equal(draw(RandomWeights(7, gpu)), on_gpu)  # as under --offload
    torch.testing.assert_close(on_gpu, draw(RandomWeights(7, CPU)), rtol=2e-7, atol=1e-12)
