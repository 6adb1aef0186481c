"""Everything that needs a GPU, with the results as JSON: make gpu-check [STAGES="tests solver"]

tests: the kernels and CUDA graphs against torch, and a brief training and forecast.
solver: the solver's benchmarks, beside the peers that are installed.
weather: the weather benchmarks.

A stage that runs out of time is stopped, and what it finished is kept. Failed tests fail the check; missed targets are
only reported.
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

TESTS = [
    "tests/kernels",
    "tests/solve",
    "tests/test_weather_on_a_device.py",
    "-k",
    "(triton or cuda) and not compile.py",
]
SOLVER = [
    "benchmarks/test_solver.py",
    "benchmarks/test_noise.py",
    "-k",
    "cuda and not (test_other and not 100000) and not test_auto",
]
WEATHER = ["benchmarks/test_weather.py", "-k", "cuda"]
PARALLEL = ["-n", str(min(16, os.cpu_count())), "--dist=worksteal"]
ONE_THREAD = {"OMP_NUM_THREADS": "1", "TORCHINDUCTOR_COMPILE_THREADS": "1"}


def pytest(arguments, seconds, folder, **environment):
    """Each test's outcome."""
    report = Path(folder, "report.xml")
    report.unlink(missing_ok=True)
    process = subprocess.Popen(
        [sys.executable, "-m", "pytest", "-q", "--tb=short", f"--junitxml={report}", *arguments],
        env=os.environ | environment,
        start_new_session=True,
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),  # a background job inherits "ignore"
    )
    try:
        for limit, stop in ((seconds, signal.SIGINT), (10, signal.SIGKILL)):  # on SIGINT, pytest writes its report
            with contextlib.suppress(subprocess.TimeoutExpired):
                process.wait(limit)
                break
            os.killpg(process.pid, stop)
    except KeyboardInterrupt:
        os.killpg(process.pid, signal.SIGKILL)
        raise
    cases = ElementTree.parse(report).findall(".//testcase[@name]") if report.exists() else []
    outcomes = {
        case.get("name"): f"{case[0].tag}: {case[0].get('message')}" if len(case) else "passed" for case in cases
    }
    return {"exit_status": process.wait(), "tests": outcomes}


def tests(seconds, folder):
    return pytest([*TESTS, *PARALLEL], seconds, folder, **ONE_THREAD)


def timed(arguments, seconds, folder, **environment):
    """With the card to itself."""
    log = Path(folder, "timings.jsonl")
    log.write_text("")
    options = ["--benchmark-only", "--benchmark-quiet", "--benchmark-columns=min", "--tb=line"]
    outcomes = pytest([*arguments, *options], seconds, folder, BENCHMARK_LOG=str(log), **environment)
    return outcomes | {"timings": [json.loads(line) for line in log.read_text().splitlines()]}


def solver(seconds, folder):
    """Compiling takes longer than timing, so a first pass on all cores fills every contender's cache."""
    start = time.monotonic()
    cache = {"JAX_COMPILATION_CACHE_DIR": folder, "JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS": "0"}
    pytest([*SOLVER, *PARALLEL, "--benchmark-disable"], seconds / 2, folder, **cache, **ONE_THREAD)
    return timed(SOLVER, seconds - (time.monotonic() - start), folder, **cache)


STAGES = {"tests": tests, "solver": solver, "weather": functools.partial(timed, WEATHER)}


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("stages", nargs="*", metavar="STAGE", help="by default, all")
    parser.add_argument("--out", default=Path(os.environ.get("GPU_CHECK_OUT", "gpu-check.json")), type=Path)
    parser.add_argument("--seconds", default=240, type=float, help="the most that a stage may take")
    args = parser.parse_args()
    if unknown := set(args.stages) - set(STAGES):
        parser.error(f"the stages are {', '.join(STAGES)}, not {', '.join(sorted(unknown))}")
    if not torch.cuda.is_available():
        sys.exit(f"torch {torch.__version__} sees no GPU. `make test` checks the Triton kernels without one.")
    results = {"device": torch.cuda.get_device_name(), "versions": {x: version(x) for x in ("torch", "triton")}}
    with tempfile.TemporaryDirectory() as folder:
        for name in args.stages or STAGES:
            start = time.monotonic()
            results[name] = STAGES[name](args.seconds, folder) | {"seconds": time.monotonic() - start}
            draft = args.out.with_suffix(".partial")
            draft.write_text(json.dumps(results, indent=1))
            draft.replace(args.out)
    print(f"Wrote {args.out}")
    sys.exit("tests" in results and results["tests"]["exit_status"])


if __name__ == "__main__":
    main()
