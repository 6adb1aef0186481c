"""Everything that needs a GPU, in order of value, with the results as JSON: make gpu-check [STAGES="tests changed"]

tests: the kernels and CUDA graphs against torch, and a brief training and forecast.
changed: the solver's rows whose code has not been timed on a card, beside the peers that are installed.
weather: the weather benchmarks.
sweep: the prepared tiles, register limits and precisions, and a table of the winners.
others: the solver's remaining rows, and the programs that users have.

Results are saved after each stage. A stage that runs out of time is stopped, and what it finished is kept. Failed tests
fail the check; missed targets are only reported.
"""

import argparse
import contextlib
import functools
import json
import os
import signal
import subprocess
import sys
import tempfile
import time
from importlib.metadata import version
from pathlib import Path
from xml.etree import ElementTree

import torch

from .gpu_sweep import winners

TESTS = [
    "tests/kernels",
    "tests/solve",
    "tests/test_weather_on_a_device.py",
    "-k",
    "(triton or cuda or gpu_layouts.py) and not compile.py",
]
SOLVER = ["benchmarks/test_solver.py", "benchmarks/test_noise.py", "benchmarks/test_replay.py"]
UNTIMED = "test_large or test_path_steps or (test_other and 100000) or test_wiener or test_replay.py"
CHANGED = [*SOLVER, "-k", f"cuda and ({UNTIMED})"]
OTHERS = [*SOLVER, "benchmarks/test_programs.py", "-k", f"cuda and not ({UNTIMED} or test_other or test_auto)"]
WEATHER = ["benchmarks/test_weather.py", "-k", "cuda"]
PARALLEL = ["-n", str(min(16, os.cpu_count())), "--dist=worksteal"]
ONE_THREAD = {"OMP_NUM_THREADS": "1", "TORCHINDUCTOR_COMPILE_THREADS": "1"}


def run(module, arguments, seconds, **environment):
    """A module's exit status. When its time is up it is interrupted, so that it can report, and then killed."""
    process = subprocess.Popen(
        [sys.executable, "-m", module, *arguments],
        env=os.environ | environment,
        start_new_session=True,
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),  # a background job inherits "ignore"
    )
    try:
        for limit, stop in ((seconds, signal.SIGINT), (10, signal.SIGKILL)):
            with contextlib.suppress(subprocess.TimeoutExpired):
                return process.wait(limit)
            os.killpg(process.pid, stop)
    except KeyboardInterrupt:
        os.killpg(process.pid, signal.SIGKILL)
        raise
    return process.wait()


def pytest(arguments, seconds, folder, **environment):
    """Each test's outcome."""
    report = Path(folder, "report.xml")
    report.unlink(missing_ok=True)
    status = run("pytest", ["-q", "--tb=short", f"--junitxml={report}", *arguments], seconds, **environment)
    cases = ElementTree.parse(report).findall(".//testcase[@name]") if report.exists() else []
    outcomes = {
        case.get("name"): f"{case[0].tag}: {case[0].get('message')}" if len(case) else "passed" for case in cases
    }
    return {"exit_status": status, "tests": outcomes}


def tests(seconds, folder):
    """Each outcome is printed with its test's name at once, since a run that is killed writes no report."""
    return pytest([*TESTS, *PARALLEL, "-vv"], seconds, folder, **ONE_THREAD)


def empty_log(folder):
    log = Path(folder, "timings.jsonl")
    log.write_text("")
    return log


def entries(log):
    return [json.loads(line) for line in log.read_text().splitlines()]


def timed(arguments, seconds, folder, **environment):
    """With the card to itself."""
    log = empty_log(folder)
    options = ["--benchmark-only", "--benchmark-quiet", "--benchmark-columns=min", "--tb=line"]
    outcomes = pytest([*arguments, *options], seconds, folder, BENCHMARK_LOG=str(log), **environment)
    return outcomes | {"timings": entries(log)}


def compiled_then_timed(arguments, seconds, folder):
    """Compiling takes longer than timing, so a first pass on all cores fills every contender's cache."""
    start = time.monotonic()
    cache = {"JAX_COMPILATION_CACHE_DIR": folder, "JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS": "0"}
    pytest([*arguments, *PARALLEL, "--benchmark-disable"], seconds / 2, folder, **cache, **ONE_THREAD)
    return timed(arguments, seconds - (time.monotonic() - start), folder, **cache)


def sweep(seconds, folder):
    log = empty_log(folder)
    status = run("benchmarks.gpu_sweep", [str(log)], seconds, **ONE_THREAD)
    if status:  # it was stopped before it could print them
        print(winners(entries(log)))
    return {"exit_status": status, "timings": entries(log)}


STAGES = {
    "tests": tests,
    "changed": functools.partial(compiled_then_timed, CHANGED),
    "weather": functools.partial(timed, WEATHER),
    "sweep": sweep,
    "others": functools.partial(compiled_then_timed, OTHERS),
}
ALIASES = {"solver": ["changed", "others"]}


def commit():
    """What was measured, for the docs to name. A copy of the tree without its history has none."""
    with contextlib.suppress(OSError, subprocess.CalledProcessError):
        return subprocess.check_output(["git", "describe", "--always", "--dirty"], text=True).strip()
    return None


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("stages", nargs="*", metavar="STAGE", help="by default, all; solver means changed and others")
    parser.add_argument("--out", default=Path(os.environ.get("GPU_CHECK_OUT", "gpu-check.json")), type=Path)
    parser.add_argument("--seconds", default=180, type=float, help="the most that a stage may take")
    args = parser.parse_args()
    stages = [stage for name in args.stages or STAGES for stage in ALIASES.get(name, [name])]
    if unknown := set(stages) - set(STAGES):
        parser.error(f"the stages are {', '.join(STAGES)}, not {', '.join(sorted(unknown))}")
    if not torch.cuda.is_available():
        sys.exit(f"torch {torch.__version__} sees no GPU. `make test` checks the Triton kernels without one.")
    results = {"device": torch.cuda.get_device_name(), "commit": commit()}
    results["versions"] = {name: version(name) for name in ("torch", "triton")}
    with tempfile.TemporaryDirectory() as folder:
        for name in stages:
            start = time.monotonic()
            results[name] = STAGES[name](args.seconds, folder) | {"seconds": time.monotonic() - start}
            draft = args.out.with_suffix(".partial")
            draft.write_text(json.dumps(results, indent=1))
            draft.replace(args.out)
    print(f"Wrote {args.out}")
    sys.exit("tests" in results and results["tests"]["exit_status"])


if __name__ == "__main__":
    main()
