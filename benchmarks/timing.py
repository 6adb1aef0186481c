"""Wall-clock timing of tasks that may run on a GPU."""

import time

import torch

COMPILED = ("compiled", "jax scan", "diffrax")
"""Peers whose first call compiles."""


def finished(task):
    def run():
        task()
        if torch.cuda.is_available():
            torch.cuda.synchronize()

    return run


def once(task):
    start = time.perf_counter()
    task()
    return time.perf_counter() - start


def least(task, seconds):
    """The least time of as many runs as fit."""
    times = [once(task)]
    while sum(times) < seconds:
        times.append(once(task))
    return min(times)


def time_together(ours, peers):
    """Our least time and each peer's. Those in the running take turns, so that a noisy spell hits them alike."""
    peers, times = {name: finished(task) for name, task in peers.items()}, {}
    for name, task in peers.items():
        times[name] = once(task)
        if name in COMPILED or times[name] < 1:
            times[name] = once(task)
    mine = once(ours)
    for _ in range(4 if min(times.values()) < 1 else 1):
        mine = min(mine, least(ours, 0.1))
        for name in [name for name, seconds in times.items() if seconds < min(1, 3 * min(times.values()))]:
            times[name] = min(times[name], least(peers[name], 0.1))
    return mine, times
