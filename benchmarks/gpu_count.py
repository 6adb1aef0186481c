"""Counts the instructions in each benchmark kernel's time loop. This needs no GPU: make gpu-count

A card issues a fixed number of instructions a second, so the count gives a floor under a kernel's time. It is no
timing: barriers, memory and the host add to it. Every instruction of the loop counts, even in a branch that is rarely
taken. A gradient's count is that of its own kernel, which runs each step again and then sweeps it back.
"""

import argparse
import re
from typing import NamedTuple

import triton

from sdekernels.gpu.launch import Kernel, inspected

from .gpu_programs import UNTUNED, WIDE, wiener_program, workload_programs
from .workloads import GBM, LORENZ, MLP, OTHERS

# Thread-instructions a second: multiprocessors x 4 schedulers x 32 threads x the clock of an A100 and an H100.
RATES = {80: 108 * 4 * 32 * 1.41e9, 90: 132 * 4 * 32 * 1.755e9}

# Each workload's members and steps.
SIZES = [(LORENZ, 2**20, 1000), (GBM, 2**23, 256), *((workload, 100_000, 1000) for workload in OTHERS)]
SIZES += [(workload, 2**17, 200) for workload in (MLP, WIDE, *UNTUNED)]
ROWS = {workload.name: (workload, members, steps) for workload, members, steps in SIZES}
WIENER, WIENER_RUNS = "Wiener paths, 4 normals", 2**28


class Count(NamedTuple):
    instructions: int  # of all threads together, for one step of one member
    barriers: int
    registers: int
    spilled_bytes: int
    shared_bytes: int


def loops(listing):
    """The instructions of each loop that holds no other, from a disassembly."""
    code = [(int(place, 16), text) for place, text in re.findall(r"/\*([0-9a-f]{4,})\*/\s+(.*?);", listing)]
    last = max(place for place, text in code if "EXIT" in text)  # subroutines and far branches follow
    ends = {}
    for place, text in code:
        jump = re.search(r"\bBRA\b.*0x([0-9a-f]+)", text)
        if jump and int(jump[1], 16) < place <= last:
            ends[int(jump[1], 16)] = place
    bodies = {(start, end): [text for place, text in code if start <= place <= end] for start, end in ends.items()}
    bodies = {span: body for span, body in bodies.items() if not _is_helper(body)}
    return [body for (start, end), body in bodies.items() if not any(start < a and b <= end for a, b in bodies)]


def _is_helper(body):
    """A loop with no float32 arithmetic reduces a sine's huge argument, or moves gradients into float64."""
    return not any(re.search(r"\bF(FMA|MUL|ADD)\b", text) for text in body)


def count(program, architecture, allows_tf32=False):
    printed = Kernel(program).printed(architecture, allows_tf32)
    body = [text for loop in loops(inspected(printed.compiled.asm["cubin"], "-sass")) for text in loop]
    instructions = len(body) * printed.layout.warps * 32 // program.lanes
    return Count(instructions, sum(bool(re.search(r"\bBAR\b", text)) for text in body), *printed.resources)


def kernels(names):
    """Each kernel's name, program, and member-steps in its benchmark."""
    for name, (workload, members, steps) in ROWS.items():
        if not names or name in names:
            forward, backward = workload_programs(workload, members)
            yield name, forward, members * steps
            yield "  its gradient", backward, members * steps
    if not names or WIENER in names:
        yield WIENER, wiener_program(), WIENER_RUNS


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("names", nargs="*", metavar="NAME", help=f"by default, all: {'; '.join([*ROWS, WIENER])}")
    parser.add_argument("--architectures", nargs="+", type=int, choices=RATES, default=list(RATES))
    parser.add_argument("--tf32", action="store_true", help="as if torch's matmul precision allowed plain TF32")
    args = parser.parse_args()
    if unknown := set(args.names) - {*ROWS, WIENER}:
        parser.error(f"there is no kernel named {', '.join(sorted(unknown))}")
    print(f"Triton {triton.__version__:19} sm  instructions  barriers  registers  spilled B  shared KB  floor ms")
    for architecture in args.architectures:
        for name, program, member_steps in kernels(args.names):
            found = count(program, architecture, args.tf32)
            floor = 1e3 * found.instructions * member_steps / RATES[architecture]
            print(
                f"{name:26} {architecture} {found.instructions:13,} {found.barriers:9} {found.registers:10} "
                f"{found.spilled_bytes:10} {found.shared_bytes // 1024:10} {floor:9.1f}",
                flush=True,
            )


if __name__ == "__main__":
    main()
