"""Everything that needs a GPU, in under 8 minutes, with the results as JSON: make gpu-check

It holds the kernels against torch, trains and forecasts briefly, and times the benchmarks beside the peers that are
installed. A stage that runs out of time is stopped, and what it finished is kept.
"""

import argparse
import contextlib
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

BUDGET_SECONDS = 450
KERNEL_TESTS = ["tests/kernels", "tests/solve", "--ignore=tests/kernels/test_gpu_compile.py", "-k", "triton"]


def pytest(arguments, seconds, folder):
    """Each test's outcome."""
    report = Path(folder, "report.xml")
    report.unlink(missing_ok=True)
    process = subprocess.Popen(
        [sys.executable, "-m", "pytest", "-q", "--tb=short", f"--junitxml={report}", *arguments],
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


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--out", default=Path(os.environ.get("GPU_CHECK_OUT", "gpu-check.json")), type=Path)
    parser.add_argument("--rehearse", action="store_true", help="run without a GPU, in Triton's interpreter")
    args = parser.parse_args()
    if not (args.rehearse or torch.cuda.is_available()):
        sys.exit(f"torch {torch.__version__} sees no GPU. `make test` checks the Triton kernels without one.")
    device, deadline = "cpu" if args.rehearse else "cuda", time.monotonic() + BUDGET_SECONDS
    results = {"device": "none (a rehearsal)" if args.rehearse else torch.cuda.get_device_name()}
    results["versions"] = {name: version(name) for name in ("torch", "triton")}

    def save(**stage):
        results.update(stage)
        draft = args.out.with_suffix(".partial")
        draft.write_text(json.dumps(results, indent=1))
        draft.replace(args.out)

    with tempfile.TemporaryDirectory() as folder:
        save(kernels=pytest([*KERNEL_TESTS, "-n", str(min(8, os.cpu_count()))], 200, folder))
        save(weather=pytest(["tests/test_weather_on_a_device.py", "-k", device], 70, folder))
        timings = Path(folder, "timings.jsonl")
        timings.touch()
        os.environ["BENCHMARK_LOG"] = str(timings)
        chosen = f"({device} or gpu_path) and not (test_other and not 100000) and not test_auto"
        files = ["benchmarks/test_noise.py", "benchmarks/test_solver.py"]
        options = ["--benchmark-only", "-k", chosen]
        save(targets=pytest([*files, *options], deadline - time.monotonic(), folder))
        save(timings=[json.loads(line) for line in timings.read_text().splitlines()])
    print(f"Wrote {args.out}")
    sys.exit(any(results[stage]["exit_status"] for stage in ("kernels", "weather")))


if __name__ == "__main__":
    main()
