"""Run checks in several processes. Triton compiles each kernel on first use, for about a second and on one core."""

import multiprocessing
import os
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ProcessPoolExecutor, as_completed
from typing import TypeVar

import torch

Task = TypeVar("Task")
Result = TypeVar("Result")

MOST_JOBS = 16


def default_jobs(bytes_each: int = 0) -> int:
    """One process for each core, as far as the GPU has room for their CUDA contexts and tensors. Without a GPU, one."""
    if not torch.cuda.is_available():
        return 1
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    return max(1, min(cores, MOST_JOBS, torch.cuda.mem_get_info()[0] // (2**30 + bytes_each)))


def as_finished(function: Callable[[Task], Result], tasks: Sequence[Task], jobs: int) -> Iterator[tuple[Task, Result]]:
    """Each task with its result, as soon as there is one. A single job runs in this process."""
    jobs = min(jobs, len(tasks))
    if jobs <= 1:
        yield from ((task, function(task)) for task in tasks)
        return
    # A forked process cannot use CUDA.
    pool = ProcessPoolExecutor(jobs, multiprocessing.get_context("spawn"), torch.set_num_threads, (1,))
    try:
        futures = {pool.submit(function, task): task for task in tasks}
        for future in as_completed(futures):
            yield futures[future], future.result()
    finally:
        pool.shutdown(cancel_futures=True)
