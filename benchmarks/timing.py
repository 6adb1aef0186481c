"""Timing of tasks that may run on a GPU."""

import contextlib
import math
import signal
import time
import traceback

import torch

COMPILED = ("compiled", "jax scan", "diffrax")
"""Peers whose first call compiles."""


_clock = time.perf_counter


def use_cpu_time():
    """Count this process's CPU time on one thread of torch's, which other work on the machine disturbs little."""
    global _clock
    _clock = time.process_time
    torch.set_num_threads(1)


def finished(task):
    def run():
        task()
        if torch.cuda.is_available():
            torch.cuda.synchronize()

    return run


def once(task):
    start = _clock()
    task()
    return _clock() - start


def least(task, seconds):
    """The least time of as many runs as fit."""
    times = [once(task)]
    while sum(times) < seconds:
        times.append(once(task))
    return min(times)


class _OutOfTimeError(BaseException):
    pass


def _in_finaliser(frame):
    """Where an exception would be reported, and not raised."""
    return any(
        caller.f_code.co_name in ("__del__", "unraisable_hook") or "weakref" in caller.f_code.co_filename
        for caller, _ in traceback.walk_stack(frame)
    )


def within(task, seconds):
    """The time of one run, or infinity if it had to be stopped.

    The alarm repeats, since it must wait for a finaliser to end. It is on the wall clock, since an alarm on CPU time
    makes that clock too coarse to read.
    """
    deadline = _clock() + seconds

    def stop_if_late(_, frame):
        if _clock() > deadline and not _in_finaliser(frame):
            raise _OutOfTimeError

    previous = signal.signal(signal.SIGALRM, stop_if_late)
    with contextlib.suppress(_OutOfTimeError):
        signal.setitimer(signal.ITIMER_REAL, seconds, 0.1)
        try:
            return once(task)
        finally:
            signal.setitimer(signal.ITIMER_REAL, 0)
            signal.signal(signal.SIGALRM, previous)
    return math.inf


def time_together(ours, peers, patient=True):
    """Our least time and each peer's. Those in the running take turns, so that a noisy spell hits them alike.

    Unless `patient`, a peer is stopped once it has taken three times as long as another, and 0.2 s to warm up.
    """
    peers, times = {name: finished(task) for name, task in peers.items()}, {}
    for name in sorted(peers, key=lambda name: name not in COMPILED):
        hurried = times and not patient and name not in COMPILED
        times[name] = within(peers[name], 0.2 + 3 * min(times.values())) if hurried else once(peers[name])
        if name in COMPILED or times[name] < 1:
            times[name] = once(peers[name])
    mine = once(ours)
    for _ in range(4 if min(times.values()) < 0.25 else 1):
        mine = min(mine, least(ours, 0.05))
        for name in [name for name, seconds in times.items() if seconds < min(1, 3 * min(times.values()))]:
            times[name] = min(times[name], least(peers[name], 0.05))
    return mine, times
