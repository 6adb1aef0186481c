"""Time programs by CPU time on one thread, which other work on the machine disturbs little."""

import argparse
from types import SimpleNamespace

import torchsde

import sdesolve

from ..timing import least, once, use_cpu_time
from . import PROGRAMS
from .program import assert_as_torchsde, with_options


def explaining(options):
    """sdesolve, printing how it runs each solve."""

    def solve(*arguments, **keywords):
        keywords = {name: value for name, value in keywords.items() if not name.startswith("adjoint_")} | options
        print(f"  {sdesolve.explain(*arguments, **keywords)}")
        return sdesolve.sdeint(*arguments, **keywords)

    return SimpleNamespace(sdeint=solve, sdeint_adjoint=solve)


def measure(name, args):
    program, options = PROGRAMS[name], {"backend": args.backend, "tier": args.tier}
    run, ours = program.load(), with_options(**options)
    first = once(lambda: run(ours))
    mine = least(lambda: run(ours), 0.5)
    line = f"{name:26}{1e3 * mine:8.1f} ms, first {first:4.1f} s"
    if not args.alone:
        peer, task = ("diffrax", program.diffrax()) if program.diffrax else ("torchsde", lambda: run(torchsde))
        theirs = min(once(task), least(task, 0.5))
        line += f" | {peer:8}{1e3 * theirs:8.1f} ms | {theirs / mine:5.2f}x, target {program.target}"
    print(line, flush=True)
    if args.explain:
        run(explaining(options))
    if args.check:
        assert_as_torchsde(run, ours)


def main():
    parser = argparse.ArgumentParser(prog="python -m benchmarks.programs", description=__doc__)
    parser.add_argument("names", nargs="*", metavar="NAME", help=f"by default, all: {', '.join(PROGRAMS)}")
    parser.add_argument("--alone", action="store_true", help="do not time the peer")
    parser.add_argument("--check", action="store_true", help="compare the results with torchsde's on one path")
    parser.add_argument("--explain", action="store_true", help="say how each solve runs")
    parser.add_argument("--backend", default="auto")
    parser.add_argument("--tier")
    args = parser.parse_args()
    if unknown := set(args.names) - set(PROGRAMS):
        parser.error(f"there is no program {', '.join(sorted(unknown))}")
    use_cpu_time()
    for name in args.names or PROGRAMS:
        measure(name, args)


if __name__ == "__main__":
    main()
