"""Data parallelism across the processes that `torchrun` starts.

Outside `join_process_group`, and without `torchrun`, the rank is 0 and the world size is 1.
"""

import atexit
import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

_SINGLE_PROCESS = (0, 1)
_rank_and_world_size = _SINGLE_PROCESS


@contextmanager
def join_process_group(get_gpu_index: Callable[[], int | None]) -> Iterator[None]:
    """Share the block's work with the other processes, and end it with a barrier.

    Args:
        get_gpu_index: Returns this process's GPU, or None for the CPU. It is called only if there
            are other processes.
    """
    global _rank_and_world_size
    if int(os.environ.get("WORLD_SIZE", 1)) == 1:
        yield
        return

    import torch
    from torch import distributed

    # The group is created once: a second one would race with the addresses that the first left.
    if not distributed.is_initialized():
        gpu_index = get_gpu_index()
        if gpu_index is not None:
            torch.cuda.set_device(gpu_index)
        uses_nccl = gpu_index is not None and distributed.is_nccl_available()
        distributed.init_process_group("cpu:gloo,cuda:nccl" if uses_nccl else "gloo")
        atexit.register(distributed.destroy_process_group)
    _rank_and_world_size = (distributed.get_rank(), distributed.get_world_size())
    try:
        yield
        distributed.barrier()
    finally:
        _rank_and_world_size = _SINGLE_PROCESS


def get_local_rank() -> int:
    """Return this process's index on its machine, which is also its default GPU."""
    return int(os.environ.get("LOCAL_RANK", 0))


def get_rank_and_world_size() -> tuple[int, int]:
    """Return this process's index in the group, and the number of processes."""
    return _rank_and_world_size


def is_main_process() -> bool:
    """Return whether this process has rank 0, and so writes the output files."""
    rank, _ = get_rank_and_world_size()
    return rank == 0


def get_rank_slice(item_count: int) -> slice:
    """Return this process's contiguous shard of `item_count` items."""
    rank, world_size = get_rank_and_world_size()
    start = item_count * rank // world_size
    stop = item_count * (rank + 1) // world_size
    return slice(start, stop)


def all_gather_objects[Value](local_object: Value) -> list[Value]:
    """Return every process's `local_object`, in rank order."""
    _, world_size = get_rank_and_world_size()
    objects: list[Any] = [local_object] * world_size
    if world_size > 1:
        from torch import distributed

        distributed.all_gather_object(objects, local_object)
    return objects
