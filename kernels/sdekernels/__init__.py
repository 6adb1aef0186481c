"""Compiled kernels for stochastic recurrences: one small graph, printed for Numba on the CPU and Triton on a GPU.

This module is all that sdesolve imports. A compiler is loaded only when its first kernel is needed.
"""

from .ir.derivatives import gradient, jvp, mark, reads, unmarked, vjp
from .ir.evaluate import CheckFailed, evaluator
from .ir.functions import FUNCTIONS, call, sqrt
from .ir.graph import (
    Node,
    apply,
    at_least,
    at_most,
    bind,
    checked,
    components,
    concat,
    const,
    dense,
    fetch,
    fma,
    gather,
    iota,
    ordered,
    reduce,
    rewrite,
    runs,
    slot,
    slots,
    sums,
    surrogate,
    where,
    widen,
)
from .layers import attention, filters, gating, mixing, norm, products, winograd
from .programs.events import CLOCK, Events
from .programs.jumps import MOST_JUMPS, Jump, jump_streams, step_chances
from .programs.launch import Run, gradient_inputs, solve
from .programs.layout import MAX_SIZE, Keys
from .programs.recurrence import Table
from .programs.step import Place, Pointwise
from .programs.trajectory import Trajectory
from .programs.tree import Tree
from .programs.walk import chances, normals, walk
from .runtime.backends import DTYPES, KernelError, backend_for, table, unavailable
from .runtime.verify import agree

__all__ = [
    "CLOCK",
    "DTYPES",
    "FUNCTIONS",
    "MAX_SIZE",
    "MOST_JUMPS",
    "CheckFailed",
    "Events",
    "Jump",
    "KernelError",
    "Keys",
    "Node",
    "Place",
    "Pointwise",
    "Run",
    "Table",
    "Trajectory",
    "Tree",
    "agree",
    "apply",
    "at_least",
    "at_most",
    "attention",
    "backend_for",
    "bind",
    "call",
    "chances",
    "checked",
    "components",
    "concat",
    "const",
    "dense",
    "evaluator",
    "fetch",
    "filters",
    "fma",
    "gather",
    "gating",
    "gradient",
    "gradient_inputs",
    "iota",
    "jump_streams",
    "jvp",
    "mark",
    "mixing",
    "norm",
    "normals",
    "ordered",
    "products",
    "reads",
    "reduce",
    "rewrite",
    "runs",
    "slot",
    "slots",
    "solve",
    "sqrt",
    "step_chances",
    "sums",
    "surrogate",
    "table",
    "unavailable",
    "unmarked",
    "vjp",
    "walk",
    "where",
    "widen",
    "winograd",
]
