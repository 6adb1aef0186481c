"""A solve inside `torch.compile(fullgraph=True)`. Only Dynamo imports this module.

Dynamo traces each of the SDE's functions into a graph of its own, and so guards the Python values that they read and
finds the tensors that they use. The solve is then one call of `operation.solve`, which runs as usual on them.
"""

from __future__ import annotations

import inspect
import math
import operator
from collections.abc import Callable, Sequence
from typing import Any, NoReturn

import torch
from torch import Tensor, fx
from torch._dynamo.comptime import ComptimeContext, comptime
from torch._dynamo.exc import TorchDynamoException, Unsupported
from torch._dynamo.symbolic_convert import InstructionTranslator
from torch._dynamo.variables.builder import wrap_fx_proxy
from torch._dynamo.variables.higher_order_ops import discard_graph_changes, dynamo_enable_grad, speculate_subgraph
from torch.nn import functional
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_map_only

from .checks import working_dtype
from .equations.calculus import Converted
from .equations.coefficients import Coefficients
from .integrate.request import Request
from .operation import Operand, Runner, Site, TracedFunction, draw_seed, register

_PASSED_ON = (
    *("ts", "method", "dt", "adaptive", "rtol", "atol", "dt_min", "options", "logqp"),
    *("first_member", "backend", "tier", "on_nonfinite", "progress", "antithetic"),
)
"""The arguments that reach the solve as they are."""

_NORMS: dict[Any, str] = {functional.batch_norm: "training", functional.instance_norm: "use_input_stats"}
"""The functions that may update running statistics, with the argument that makes them."""

_PLAIN: dict[Any, Any] = {torch.sym_float: float, torch.sym_int: int, torch.sym_min: min, torch.sym_max: max}
"""Python's own functions of numbers, which can be fused, for those that Dynamo writes in their place."""
_PLAIN |= {getattr(torch, f"_sym_{name}"): getattr(math, name) for name in ("sin", "cos", "tan", "tanh", "sqrt")}

_SOLVE: Any = torch.ops.sdesolve.solve.default

_SEED_RANGE = 1 << 64


@torch.compiler.assume_constant_result
def needs_one_graph() -> bool:
    """Whether a graph break would be an error."""
    translator = InstructionTranslator.current_tx()
    return translator.one_graph or translator.error_on_graph_break


def _refusal(reason: str) -> str:
    return (
        f"sdesolve cannot put this solve into one graph, because {reason}. Compile without fullgraph=True, and the "
        "solve runs between two graphs."
    )


@torch.compiler.assume_constant_result
def refuse(reason: str) -> NoReturn:
    """Raises in the compiler itself, where Dynamo would bury an exception of the traced code."""
    raise Unsupported(_refusal(reason))


def traced_solve(request: Request, run: Runner, low_memory: bool, tied: Sequence[Tensor]) -> Any:
    """What `run` would return. Dynamo traces this function."""
    y0 = request.y0
    if not isinstance(y0, Tensor) or not y0.dim():
        request.check()
    for name in ("bm", "extra_solver_state", "save", "stop"):
        if getattr(request, name) is not None:
            refuse(f"it is given {name}")
    if request.extra:
        refuse("it is given extra=True")
    converted = isinstance(request.sde, Converted)
    sde = Coefficients(request.sde.base if converted else request.sde, request.names)
    if request.logqp and sde.operator is not None:
        refuse("it has both logqp=True and a noise_operator")

    keywords = {name: getattr(request, name) for name in _PASSED_ON}
    keywords["seed"] = _signed(request.seed) if request.seed is not None else draw_seed(torch.empty(0, device="cpu"))
    settings = {
        "y0": y0,
        "keywords": keywords,
        "form": {"noise_type": sde.noise_type, "sde_type": sde.sde_type, "additive": sde.additive},
        "converted_to": request.sde.sde_type if converted else None,
        "low_memory": low_memory,
        "tied": list(tied),
    }
    ys, divergences, _ = _call_operation(run, _calls(sde, request), settings, len(request.ts))
    return (ys, divergences) if request.logqp else ys


def _signed(seed: Any) -> Any:
    """The same seed, as an integer that an operator takes."""
    return seed - _SEED_RANGE if isinstance(seed, int) and _SEED_RANGE // 2 <= seed < _SEED_RANGE else seed


def _calls(sde: Coefficients, request: Request) -> list[tuple[str, Callable[..., Any], list[Tensor]]]:
    """Each function that the solve may call, with its name and tensors like its arguments."""
    y = request.y0
    members, dtype = y.shape[0], working_dtype(y.dtype, "y0")
    column = (members, *[1] * (y.dim() - 1))
    own_times = request.adaptive == "member" or (len(request.ts) > 0 and _is_row(request.ts[0]))
    t = y.new_zeros(column if own_times else (), dtype=dtype).real

    def noise(scalar_shape: tuple[int, ...]) -> Tensor:
        if sde.matrix:
            return y.new_empty(members, sde.g(t, y).shape[-1])
        return y.new_empty(scalar_shape) if sde.noise_type == "scalar" else y

    calls = []
    for name, method in sde.methods.items():
        arguments = [t, y]
        if name == "size":
            arguments.append(y)
        elif name.endswith("_prod"):
            arguments.append(noise((members, 1)))
        if name != "h" or request.logqp:
            calls.append((name, _traceable(name, method, dtype), arguments))
    if sde.operator is not None:
        calls.append(("noise_operator", sde.operator, [noise(column).to(dtype)]))
    return calls


def _traceable(name: str, method: Callable[..., Any], dtype: torch.dtype) -> Callable[..., Any]:
    """A graph may neither return a float nor write to its arguments, as `after_step` may to y."""

    def function(t: Tensor, y: Tensor, *v: Tensor) -> Any:
        def as_tensor(x: Any) -> Any:
            return y.new_ones((), dtype=dtype) * x if isinstance(x, (int, float)) else x

        result = method(t, y.clone() if name == "after_step" else y, *v)
        return tuple(as_tensor(x) for x in result) if isinstance(result, (tuple, list)) else as_tensor(result)

    return function


def _is_row(time: Any) -> bool:
    return isinstance(time, (list, tuple)) or getattr(time, "ndim", 0) > 0


def _call_operation(run: Runner, calls: list[Any], settings: dict[str, Any], times: int) -> Any:
    result = None
    comptime(_emit)  # which reads the arguments, and sets the result
    return result


def _emit(context: ComptimeContext) -> None:
    """Runs in the compiler, on its stand-ins for the variables of `_call_operation`."""
    tx: Any = context._i_will_not_complain_if_bc_breaks_InstructionTranslator()
    variables = tx.symbolic_locals
    if torch._C._are_functorch_transforms_active() or torch.autograd.forward_ad._current_level >= 0:
        refuse("it is under torch.func or forward-mode autograd")
    if torch.compiler.is_exporting():
        raise Unsupported("torch.export cannot hold a solve, which lives in this process.")
    operands = _Operands(tx)
    settings = tree_map_only(fx.Proxy, operands.add, variables["settings"].as_proxy())
    functions = {}
    for call in variables["calls"].items:
        name, function, arguments = call.items
        name = name.as_python_constant()
        code, used = _trace(tx, name, function, arguments.items)
        functions[name] = TracedFunction(code, [operands.add(proxy) for proxy in used])
    values = [proxy.node.meta["example_value"] for proxy in operands.tensors]
    device = values[0].device.type
    autocast = device, torch.get_autocast_dtype(device), torch.is_autocast_enabled(device)
    handle = register(Site(variables["run"].as_python_constant(), functions, settings, autocast))
    wanted = [torch.is_grad_enabled() and x.requires_grad for x in values]
    times, logqp = variables["times"].as_proxy(), bool(settings["keywords"]["logqp"])
    y0, *others = operands.tensors  # y0 is the first of the settings
    arguments = handle, y0, others, operands.integers, wanted, times, logqp
    node = tx.output.create_proxy("call_function", _SOLVE, arguments, {})
    variables["result"] = wrap_fx_proxy(tx, node)


class _Operands:
    """The values that are known only when the graph runs."""

    def __init__(self, tx: Any) -> None:
        self._known: dict[fx.Node, Operand] = {}
        self._tx = tx
        self.tensors: list[fx.Proxy] = []
        self.integers: list[fx.Proxy] = []

    def add(self, proxy: fx.Proxy) -> Operand:
        if proxy.node not in self._known:
            self._known[proxy.node] = self._new(proxy)
        return self._known[proxy.node]

    def _new(self, proxy: fx.Proxy) -> Operand:
        value = proxy.node.meta["example_value"]
        if isinstance(value, torch.SymInt | int):
            self.integers.append(proxy)
            return Operand("integer", len(self.integers) - 1)
        if isinstance(value, Tensor):
            self.tensors.append(proxy)
            return Operand("tensor", len(self.tensors) - 1)
        # An operator's float is a constant, so each new value would be compiled anew. A product is not.
        one = self._call(torch.ones, (), dtype=torch.float64, device="cpu")
        self.tensors.append(self._call(operator.mul, one, proxy))
        return Operand("float", len(self.tensors) - 1)

    def _call(self, function: Callable[..., Any], *args: Any, **kwargs: Any) -> fx.Proxy:
        return wrap_fx_proxy(self._tx, self._tx.output.create_proxy("call_function", function, args, kwargs)).as_proxy()


def _differentiable(x: Tensor) -> Tensor:
    """A tensor like x, which requires a gradient unless it is the time."""
    return x.detach().requires_grad_(x.dim() > 0).clone(memory_format=torch.contiguous_format)


class _Lookups(TorchFunctionMode):
    """Gives the shape of `context[i]`, for which Dynamo would ask the value of the tensor i. The graph keeps its i."""

    def __torch_function__(self, func: Any, types: Any, args: tuple = (), kwargs: Any = None) -> Any:
        if func is Tensor.__getitem__:
            args = args[0], tree_map_only(Tensor, _any_index, args[1])
        return func(*args, **(kwargs or {}))


def _any_index(index: Tensor) -> Tensor | int:
    return 0 if index.dim() == 0 and index.dtype in (torch.int32, torch.int64) else index


def _trace(tx: Any, name: str, function: Any, arguments: list[Any]) -> tuple[Callable[..., Any], list[fx.Proxy]]:
    """A function as plain code, which takes its arguments and then the values from outside that it uses.

    It is traced with gradients on, since a scheme may differentiate it though the caller does not.
    """
    draws = len(tx.output.random_calls)
    with dynamo_enable_grad(tx), _Lookups():
        with discard_graph_changes(tx):
            nodes = [tx.output.create_proxy("call_function", _differentiable, (x.as_proxy(),), {}) for x in arguments]
            examples = [wrap_fx_proxy(tx, node) for node in nodes]
        try:
            _, graph, used = speculate_subgraph(
                tx,
                function,
                examples,
                {},
                f"the SDE's {name}",
                source_target=_SOLVE,
                set_subgraph_inputs="flatten_manual",
                supports_input_mutation=False,
            )
        except TorchDynamoException as error:
            error.add_note(_refusal(f"the SDE's {name} has a side effect or cannot be traced, as is said above"))
            raise
    if any(node.op in ("get_attr", "call_module") for node in graph.nodes):
        refuse(f"the SDE's {name} holds a graph of its own, as an autograd.Function, a checkpoint or a cond does")
    if len(tx.output.random_calls) > draws:  # which Dynamo would make once for all steps
        refuse(f"the SDE's {name} has a side effect: it draws from Python's random module")
    if any(map(_updates_statistics, graph.nodes)):
        refuse(f"the SDE's {name} has a side effect: it updates running statistics")
    for node in graph.nodes:
        node.target = _PLAIN.get(node.target, node.target)
    return type(fx.GraphModule({}, graph)).forward, list(used)


def _updates_statistics(node: fx.Node) -> bool:
    """These writes do not count as versions of their tensors, so Dynamo misses them."""
    if not callable(node.target) or node.target not in _NORMS:
        return False
    call = inspect.signature(node.target).bind(*node.args, **node.kwargs)
    call.apply_defaults()
    return call.arguments["running_mean"] is not None and bool(call.arguments[_NORMS[node.target]])
