"""Iterators that compute their next items in background threads or processes."""

import atexit
import functools
import os
import pickle
import signal
import tempfile
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import BrokenExecutor, Future, ThreadPoolExecutor, wait
from contextlib import suppress
from pathlib import Path
from typing import Any

# Starting the worker processes takes half a second, which fewer cores or items do not repay.
_MIN_WORKER_COUNT = 4
_MIN_ITEMS_FOR_PROCESSES = 4096
_MAX_WORKER_COUNT = 16
_WORKER_IDLE_TIMEOUT_SECONDS = 120


def prefetch_iterator[Item](items: Iterator[Item]) -> Iterator[Item]:
    """Yield `items` while a thread produces the next one. No item may be None."""
    with ThreadPoolExecutor(1) as executor:
        future = executor.submit(next, items, None)
        while (item := future.result()) is not None:
            future = executor.submit(next, items, None)
            yield item


def prefetch_map[Item, Result](
    function: Callable[[Item], Result], items: Iterable[Item], depth: int = 2
) -> Iterator[Result]:
    """Yield `function(item)` in order, while `depth` threads process the following items."""
    with ThreadPoolExecutor(depth) as executor:
        futures: deque[Future[Result]] = deque()
        for item in items:
            futures.append(executor.submit(function, item))
            if len(futures) > depth:
                yield futures.popleft().result()
        while futures:
            yield futures.popleft().result()


def get_worker_count() -> int:
    """Return the number of cores for this process, which shares them with those of `torchrun`."""
    affinity = os.sched_getaffinity(0) if hasattr(os, "sched_getaffinity") else ()
    core_count = len(affinity) or os.cpu_count() or 1
    process_count = int(os.environ.get("LOCAL_WORLD_SIZE", 1))
    return max(1, min(core_count // process_count, _MAX_WORKER_COUNT))


def should_use_processes(item_count: int) -> bool:
    """Return whether `map_in_processes` is faster than one thread, for this many small images."""
    if item_count < _MIN_ITEMS_FOR_PROCESSES or get_worker_count() < _MIN_WORKER_COUNT:
        return False
    import multiprocessing

    return not multiprocessing.current_process().daemon  # which must not have child processes


def map_in_processes[Item, Result](
    function: Callable[[Item], Result], items: Sequence[Item]
) -> Iterator[Result]:
    """Yield `function(item)` in order, while worker processes compute the following results.

    It is for Python code, which threads cannot run in parallel. The workers do not import the
    caller's main module, and later calls reuse them. If they fail, this process does the rest.
    """
    completed_count = 0
    with suppress(BrokenExecutor, OSError):  # such as a killed worker, or a full temporary disk
        for result in _generate_worker_results(function, items):
            yield result
            completed_count += 1
    yield from map(function, items[completed_count:])


def _generate_worker_results[Item, Result](
    function: Callable[[Item], Result], items: Iterable[Item]
) -> Iterator[Result]:
    executor = _get_process_pool()
    futures: deque[Future[Path]] = deque()
    with tempfile.TemporaryDirectory(prefix="kinbase-") as directory:
        try:
            for index, item in enumerate(items):
                path = Path(directory, str(index))
                futures.append(executor.submit(_write_result, function, item, Path.cwd(), path))
                if len(futures) > 2 * get_worker_count():
                    yield _read_result(futures.popleft().result())
            while futures:
                yield _read_result(futures.popleft().result())
        finally:
            wait(futures)


@functools.cache
def _get_process_pool() -> Any:
    from loky import ProcessPoolExecutor

    # A pool that survives until the modules are torn down prints a traceback.
    atexit.register(_get_process_pool.cache_clear)
    return ProcessPoolExecutor(
        get_worker_count(),
        timeout=_WORKER_IDLE_TIMEOUT_SECONDS,
        initializer=signal.signal,  # only the main process reports an interrupt
        initargs=(signal.SIGINT, signal.SIG_IGN),
        env={"OMP_NUM_THREADS": "1", "OPENBLAS_NUM_THREADS": "1"},
    )


def _write_result(
    function: Callable[[Any], object], item: object, working_directory: Path, path: Path
) -> Path:
    """Return the result through a file. A pipe is several times slower for megabytes."""
    os.chdir(working_directory)
    path.write_bytes(pickle.dumps(function(item), pickle.HIGHEST_PROTOCOL))
    return path


def _read_result(path: Path) -> Any:
    with path.open("rb") as file:
        result = pickle.load(file)
    path.unlink()
    return result
