"""Faults to plant in a rank, each of which gloo alone would forgive. Ranks import this module."""

import torch

from megatron_lite.distributed.async_work import AsyncWork
from megatron_lite.distributed.collectives import all_reduce
from megatron_lite.layers import rope
from megatron_lite.pipeline import executor
from megatron_lite.tensor_parallel import group
from megatron_lite.zero.native_engine import NativeBucket


def read_before_wait(world):
    def without_waiting(arrivals):
        yield from (rows for rows, _ in arrivals)
        AsyncWork([transfer for _, transfer in arrivals]).wait()

    group._as_they_arrive = without_waiting


def reuse_in_flight(world):
    send = executor.send

    def send_and_clear(tensors, *rest):
        copies = [tensor.clone() for tensor in tensors]
        sending = send(copies, *rest)
        copies[0].zero_()
        return sending

    executor.send = send_and_clear


def free_in_flight(world):
    gather = NativeBucket._gather

    def gather_and_free(bucket):
        gather(bucket)
        if bucket.zero_stage == 3:
            bucket._weights.untyped_storage().resize_(0)

    NativeBucket._gather = gather_and_free


def never_wait(world):
    share = NativeBucket.gather_new_weights

    def share_and_forget(bucket):
        share(bucket)
        all_reduce(torch.ones(1), bucket._group)

    NativeBucket.gather_new_weights = share_and_forget


def swap_order(world):
    """Two ranks start transfers on two communicators in opposite orders."""
    share = NativeBucket.gather_new_weights

    def share_and_swap(bucket):
        share(bucket)
        groups = [bucket._group, world.join_groups([bucket._group.ranks], "dp", "other")[bucket._group.ranks]]
        groups[1] = type(groups[0])(**vars(groups[1]) | {"backend": groups[0].backend})
        AsyncWork([all_reduce(torch.ones(1), each) for each in (reversed(groups) if world.rank else groups)]).wait()

    NativeBucket.gather_new_weights = share_and_swap


def round_angles_to_bf16(world):
    """Changes nothing in fp32, as it follows the weights' dtype."""
    rotate = rope.rotate

    def rotate_by_rounded_angles(heads, cos, sin, interleaved):
        angles = (torch.atan2(sin, cos) + 16 * torch.pi).to(heads.dtype).float()
        return rotate(heads, angles.cos(), angles.sin(), interleaved)

    rope.rotate = rotate_by_rounded_angles
