"""A function with a side effect or a hidden input is solved as plain stepping would solve it."""

import collections
import dataclasses
import functools
import itertools
import math
import os
import queue
import random
import sys
import threading
import time
import types

import numba
import numpy as np
import pandas as pd
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn
from torch.autograd import Variable

import sdesolve
from sdesolve import SDE, sdeint
from tests.support import HAS_TORCHSCRIPT, assert_close

STEPS, DT = 80, 1 / 64


def seed_all():
    torch.manual_seed(3), random.seed(3), np.random.seed(3)


def stepped(f, g, y, steps=STEPS, dt=DT):
    """Euler-Maruyama with no solver, on the noise of seed 0."""
    ts = torch.arange(steps + 1, dtype=y.dtype) * dt
    for t, dW in zip(ts, sdesolve.wiener_paths(ts, y.shape, seed=0, dtype=y.dtype).diff(dim=0), strict=False):
        y = y + f(t.clone(), y) * dt + g(t.clone(), y) * dW
    return y


def solved(f, g, y, steps=STEPS, dt=DT, solver=sdeint, **options):
    return solver(SDE(f, g), y, [0, steps * dt], dt=dt, method="euler", seed=0, **options)[-1]


def next_draws():
    return torch.rand(()).item(), random.random(), np.random.rand()


def assert_as_plain_stepping(make, **options):
    """`make()` gives a fresh f. Later calls of it, and later random numbers, must be those of plain stepping too."""
    results = []
    for solve in (stepped, functools.partial(solved, **options)):
        seed_all()
        f, y0 = make(), torch.linspace(0.5, 1.5, 6, dtype=torch.float64).view(3, 2)
        y = solve(f, lambda t, y: 0.1 + 0 * y, y0.clone())
        results.append((y.detach(), f(y.new_tensor(0.25), y0).detach() + 0 * y0, torch.tensor(next_draws())))
    for found, expected in zip(results[1], results[0], strict=True):
        assert_close(found, expected, 2000)


def whole_slice(y: torch.Tensor) -> torch.Tensor:
    return y[:, :]


def is_low(y: torch.Tensor) -> bool:
    return bool(y.min() < 0.3)


def rare(count):
    """Nothing for the first calls, so that no number of trial calls would show it."""
    return 1.0 if count > 40 else 0.0


def in_a_closure(f):
    count = 0

    def wrapped(t, y):
        nonlocal count
        count += 1
        return f(t, y) + rare(count)

    return wrapped


def counting(make, advance):
    """An impurity that advances some state on each call, and uses the count."""

    def wrap(f):
        state = make()
        return lambda t, y: f(t, y) + rare(advance(state))

    return wrap


def bump(container, key):
    container[key] += 1
    return float(container[key])


def bump_attribute(x):
    x.n += 1
    return x.n


class Slotted:
    __slots__ = ("n",)

    def __init__(self):
        self.n = 0


class Counter:
    n = 0

    def __call__(self):
        self.n += 1
        return self.n

    @property
    def tick(self):
        return self()


def class_counter():
    class Shared:
        n = 0

        def tick(self):
            type(self).n += 1
            return self.n

    return Shared()


def global_counter():
    module = types.ModuleType("users_module")
    exec("n = 0\ndef tick():\n    global n\n    n += 1\n    return n", vars(module))
    exec("def call(name):\n    return globals()[name]()", vars(module))
    return module


def default_argument():
    return lambda calls=[]: calls.append(0) or len(calls)


def function_attribute():
    def tick():
        tick.n += 1
        return tick.n

    tick.n = 0
    return tick


def numbers():
    n = 0
    while True:
        n += 1
        yield n


def filled_queue():
    items = queue.Queue()
    for n in range(10_000):
        items.put(n)
    return items


def drawing(draw):
    return lambda f: lambda t, y: f(t, y) + float(draw() < 0.05)


def drawing_from(make, draw):
    def wrap(f):
        generator = make()
        return lambda t, y: f(t, y) + float(draw(generator) < 0.05)

    return wrap


def delayed(f):
    past = collections.deque(maxlen=20)
    return lambda t, y: past.append(y) or f(t, past[0])


def stored(f):
    memory = types.SimpleNamespace(inner=types.SimpleNamespace(last=0.0))

    def wrapped(t, y):
        before, memory.inner.last = memory.inner.last, y.tanh()
        return f(t, y) - before

    return wrapped


def hooked(f):
    layer, counter = nn.Sequential(nn.Identity()), Counter()
    layer[0].register_forward_hook(lambda module, inputs, output: output + rare(counter()))
    return lambda t, y: layer(f(t, y))


def lazy_mask(f):
    holder = types.SimpleNamespace(mask=None)

    def wrapped(t, y):
        if holder.mask is None:
            holder.mask = torch.empty(y.shape, dtype=y.dtype)
            holder.mask.bernoulli_(0.8)
        return f(t, y) * holder.mask

    return wrapped


def lazy_layer(f):
    layer = nn.LazyLinear(2, dtype=torch.float64)
    return lambda t, y: f(t, y) + 0.1 * layer(y).tanh()


def memoised_draw(f):
    offset = functools.cache(lambda: torch.rand((), dtype=torch.float64))
    return lambda t, y: f(t, y) + offset()


def running_mean(f):
    norm = nn.BatchNorm1d(2, affine=False).double()
    return lambda t, y: f(t, y) + 0 * norm(y) - norm.running_mean


def later_only(f):
    counter = Counter()
    return lambda t, y: f(t, y) + (0.01 * counter() if t > 0.5 else 0.0)


def later_in_python(f):
    counter = Counter()
    return lambda t, y: f(t, y) + (0.01 * counter() if float(t) > 0.5 else math.sin(t))


def at_another_state(f):
    counter = Counter()
    return lambda t, y: f(t, y) + (0.01 * counter() if (y < 0.3).any() else 0.0)


IMPURITIES = {
    "Variable": lambda f: lambda t, y: f(t, Variable(y)),
    "Variable of t": lambda f: lambda t, y: f(t, y) + Variable(t),
    "Variable of a test": lambda f: lambda t, y: f(t, y) + Variable((y < 0.3).double()),
    "Parameter": lambda f: lambda t, y: f(t, nn.Parameter(y.detach(), False)),
    "Tensor": lambda f: lambda t, y: f(t, torch.Tensor(y)),
    "as_subclass": lambda f: lambda t, y: f(t, y.as_subclass(torch.Tensor)),
    "dlpack": lambda f: lambda t, y: f(t, torch.from_dlpack(torch.utils.dlpack.to_dlpack(y.detach()))),
    "closure": in_a_closure,
    "dict": counting(lambda: {"a": [{"n": 0}]}, lambda s: bump(s["a"][0], "n")),
    "defaultdict": counting(lambda: collections.defaultdict(int), lambda s: bump(s, "n")),
    "list": counting(list, lambda s: s.append(0) or len(s)),
    "long list": counting(lambda: [0] * 10_000, lambda s: bump(s, 5000)),
    "set": counting(set, lambda s: s.add(len(s)) or len(s)),
    "bytearray": counting(lambda: bytearray(1), lambda s: bump(s, 0)),
    "array": counting(lambda: np.zeros(3), lambda s: bump(s, 1)),
    "long array": counting(lambda: np.zeros(100_000), lambda s: bump(s, 1)),
    "tensor": counting(lambda: torch.zeros(3), lambda s: bump(s, 1)),
    "tensor's data": counting(lambda: torch.zeros(3), lambda s: bump(s.data, 1)),
    "tensor through NumPy": counting(lambda: torch.zeros(3), lambda s: bump(s.numpy(), 1)),
    "slots": counting(Slotted, bump_attribute),
    "callable": counting(Counter, lambda s: s()),
    "bound method": counting(lambda: Counter().__call__, lambda s: s()),
    "property": counting(Counter, lambda s: s.tick),
    "partial": counting(lambda: functools.partial(bump, [0], 0), lambda s: s()),
    "getattr": counting(Counter, lambda s: getattr(s, "".join("tick"))),
    "class attribute": counting(class_counter, lambda s: s.tick()),
    "global": counting(global_counter, lambda s: s.tick()),
    "global by its name": counting(global_counter, lambda s: s.call("TICK".lower())),
    "default argument": counting(default_argument, lambda s: s()),
    "function attribute": counting(function_attribute, lambda s: s()),
    "thread local": counting(threading.local, lambda s: setattr(s, "n", getattr(s, "n", 0) + 1) or s.n),
    "count": counting(itertools.count, next),
    "its method": counting(lambda: itertools.count().__next__, lambda s: s()),
    "iterator": counting(lambda: iter(range(10_000)), next),
    "generator": counting(numbers, next),
    "queue": counting(filled_queue, lambda s: s.get()),
    "random": drawing(lambda: random.random()),
    "random's method": drawing(random.random),
    "imported inside": drawing(lambda: __import__("random").random()),
    "numpy": drawing(lambda: np.random.rand()),
    "numpy's method": drawing(np.random.rand),
    "pandas": drawing_from(lambda: pd.Series([1.0] * 15 + [0.0]), lambda s: s.sample().iloc[0]),
    "poisson": drawing(lambda: np.random.poisson(3)),
    "torch": drawing(lambda: torch.rand(())),
    "binomial": drawing(lambda: torch.binomial(torch.tensor(1.0), torch.tensor(0.95))),
    "distribution": drawing(lambda: torch.distributions.Uniform(0.0, 1.0).sample()),
    "Random": drawing_from(lambda: random.Random(1), lambda s: s.random()),
    "RandomState": drawing_from(lambda: np.random.RandomState(1), lambda s: s.rand()),
    "default_rng": drawing_from(lambda: np.random.default_rng(1), lambda s: s.random()),
    "Generator": drawing_from(lambda: torch.Generator().manual_seed(1), lambda s: torch.rand((), generator=s)),
    "dropout": lambda f: lambda t, y: nn.functional.dropout(f(t, y), 0.01),
    "delay": delayed,
    "stored feature": stored,
    "hook": hooked,
    "lazy mask": lazy_mask,
    "lazy layer": lazy_layer,
    "memoised draw": memoised_draw,
    "running mean": running_mean,
    "later only": later_only,
    "later, in Python": later_in_python,
    "at another state": at_another_state,
}
if HAS_TORCHSCRIPT:
    scripted_slice, scripted_test = torch.jit.script(whole_slice), torch.jit.script(is_low)
    IMPURITIES["scripted slice"] = lambda f: lambda t, y: f(t, scripted_slice(y))
    IMPURITIES["scripted test"] = lambda f: lambda t, y: f(t, y) + float(scripted_test(y))


def decay(t, y):
    return -y


@pytest.mark.parametrize("name", IMPURITIES)
def test_each_impurity_is_solved_as_plain_stepping_solves_it(name):
    assert_as_plain_stepping(lambda: IMPURITIES[name](decay))


class Holder(nn.Module):
    def __init__(self, f):
        super().__init__()
        self.parts = {"drift": [f]}

    def forward(self, t, y):
        return self.parts["drift"][0](t, y)


def beyond_a_glance(f):
    chain = functools.reduce(lambda inner, _: [inner], range(3000), f)

    def wrapped(t, y):
        inner = chain
        while isinstance(inner, list):
            (inner,) = inner
        return inner(t, y)

    return wrapped


HOLDERS = {
    "module": Holder,
    "method": lambda f: Holder(f).forward,
    "partial": lambda f: functools.partial(lambda inner, t, y: inner[0](t, y), (f,)),
    "decorator": torch.enable_grad(),
    "far": beyond_a_glance,
}
TABLE = torch.linspace(0, 1, 30, dtype=torch.float64)
DRIFTS = [
    decay,
    lambda t, y: t.cos() - y.tanh(),
    lambda t, y: math.sin(t) * TABLE[(t * 20).long()] - y,
    lambda t, y: TABLE[torch.bucketize(y, TABLE).clamp(max=29)] - 2 * y,
]


@settings(max_examples=60)
@given(st.sampled_from(DRIFTS), st.lists(st.sampled_from([*IMPURITIES, *HOLDERS]), max_size=4))
def test_any_nesting_of_impurities_is_solved_as_plain_stepping_solves_it(drift, names):
    wrappers = [(IMPURITIES | HOLDERS)[name] for name in names]
    assert_as_plain_stepping(lambda: functools.reduce(lambda f, wrap: wrap(f), wrappers, drift))


def test_a_function_that_turns_impure_is_noticed_though_its_operations_stay_the_same():
    def make(counts):
        counter = Counter()
        return lambda t, y: rare(counter() if counts else 0) - y

    assert sdesolve.explain(SDE(make(False), decay), torch.ones(3, 2), [0, 1]).tier == "trajectory"
    assert_as_plain_stepping(lambda: make(False))
    assert_as_plain_stepping(lambda: make(True))


def test_a_hidden_alias_decays_as_it_should():
    y = sdeint(SDE(lambda t, y: -Variable(y), lambda t, y: 0), torch.ones(1, 1), [0, 3])[-1]
    assert y.item() == pytest.approx(math.exp(-3), rel=1e-3)


@pytest.mark.parametrize("noise_type", ["diagonal", "general"])
def test_g_may_read_a_feature_that_f_has_stored(noise_type):
    class Net(nn.Module):
        def forward(self, y):
            self.h = y.tanh()
            return -self.h

    class Model(nn.Module):
        def __init__(self):
            super().__init__()
            self.net, self.noise_type, self.sde_type = Net(), noise_type, "ito"

        def f(self, t, y):
            return self.net(y)

        def g(self, t, y):
            return 0.5 * (self.net.h if noise_type == "diagonal" else self.net.h[..., None])

    y0 = torch.ones(50, 1, dtype=torch.float64)
    expected = stepped(lambda t, y: -y.tanh(), lambda t, y: 0.5 * y.tanh(), y0)
    model = Model()
    for _ in range(2):  # the second solve finds a feature left over
        assert_close(sdeint(model, y0, [0, STEPS * DT], dt=DT, method="euler", seed=0)[-1], expected, 2000)


@pytest.mark.parametrize("make", [Counter, lambda: itertools.count(1).__next__])
@pytest.mark.parametrize(("noise_type", "method"), [("general", "euler"), ("diagonal", None), ("additive", None)])
def test_looking_at_g_does_not_count_as_a_call(make, noise_type, method):
    counter = make()

    def g(t, y):
        return (0 * counter() + torch.ones(3, 2, 1)) if noise_type != "diagonal" else 0 * counter() + y

    sdeint(SDE(decay, g, noise_type), torch.ones(3, 2), [0, 1], dt=0.01, method=method)
    assert counter() - 1 == 100 * {"general": 1, "diagonal": 4, "additive": 2}[noise_type]


@pytest.mark.parametrize(
    "source", [lambda: time.time() % 1, lambda: os.urandom(1)[0] / 256, lambda: np.random.default_rng().random()]
)
def test_clocks_and_fresh_entropy_are_not_frozen(source):
    sde = SDE(lambda t, y: float(source() < 1e-9) - y, decay)
    assert "clock, file or source of entropy" in sdesolve.explain(sde, torch.ones(3, 2), [0, 1]).reason


def test_what_lies_unnamed_beside_a_drift_does_not_keep_it_from_fusing():
    class Model(sdesolve.SDEIto):
        def __init__(self):
            super().__init__("diagonal")
            self.batches, self.started, self.log = itertools.count(), time.time, [[] for _ in range(300_000)]

        def f(self, t, y):
            return -y

        g = f

        def training_step(self):
            return next(self.batches), self.started()

    assert sdesolve.explain(Model(), torch.ones(3, 2), [0, 1]).tier == "trajectory"


def test_a_dataclass_may_hold_a_sampler_beside_its_drift():
    @dataclasses.dataclass(frozen=True)
    class Setup:
        drift: object
        sample: object

    setup = Setup(decay, lambda n: np.random.default_rng().random(n))
    assert sdesolve.explain(SDE(lambda t, y: setup.drift(t, y), decay), torch.ones(3, 2), [0, 1]).tier == "trajectory"


def test_the_annotations_of_a_class_are_not_part_of_its_drift():
    class Model(sdesolve.SDEIto):
        sampler: np.random.Generator

        def f(self, t, y):
            return -y

        g = f

    assert sdesolve.explain(Model("diagonal"), torch.ones(3, 2), [0, 1]).tier == "trajectory"


@pytest.mark.skipif(sys.version_info < (3, 15), reason="`lazy import` is new in Python 3.15")
def test_a_lazy_import_fuses_if_it_is_pure_and_is_stepped_if_not(tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(tmp_path)
    (tmp_path / "rates.py").write_text("RATE, calls = 2, []\ndef counted(): calls.append(0); return len(calls) / 80")

    def drift(rate):
        sys.modules.pop("rates", None)
        exec(f"lazy import rates\ndef f(t, y): return -y * {rate}", scope := {"__name__": "script"})
        return scope["f"]

    assert sdesolve.explain(SDE(drift("rates.RATE"), decay), torch.ones(3, 2), [0, 1]).tier == "trajectory"
    assert_as_plain_stepping(lambda: drift("rates.counted()"))


def test_asking_how_a_solve_runs_changes_nothing():
    counter, state = Counter(), random.getstate()
    sde = SDE(lambda t, y: counter() * random.random() * y, lambda t, y: counter() * y)
    assert sdesolve.explain(sde, torch.ones(3, 2), [0, 1]).tier == "step"
    assert counter.n == 0 and random.getstate() == state


def test_solves_in_several_threads_do_not_rewind_each_others_seeds():
    sde, results = SDE(decay, lambda t, y: 1), []

    def work():
        results.extend(sdeint(sde, torch.zeros(1, 1), [0, 1], dt=1 / 64)[-1].item() for _ in range(40))

    threads = [threading.Thread(target=work) for _ in range(4)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert len(set(results)) == 160


@pytest.mark.parametrize("solver", [sdeint, sdesolve.sdeint_adjoint])
@pytest.mark.parametrize("start", [lambda rate: torch.zeros(2, dtype=rate.dtype), lambda rate: rate * torch.ones(2)])
@pytest.mark.parametrize("part", [..., 1])
def test_a_penalty_that_the_drift_adds_up_in_place_has_the_value_and_gradient_of_plain_stepping(solver, start, part):
    results = []
    for solve in (stepped, functools.partial(solved, solver=solver)):
        rate = torch.tensor(0.7, dtype=torch.float64, requires_grad=True)
        penalty = start(rate)

        def f(t, y, rate=rate, penalty=penalty):
            penalty[part] += (rate * y).square().sum()
            return -rate * y

        y = solve(f, lambda t, y: 0.1, torch.ones(3, 2, dtype=torch.float64))
        results.append((*torch.autograd.grad(y.sum() + penalty.sum(), rate), penalty.detach()))
    for found, expected in zip(*results, strict=True):
        assert_close(found, expected, 2000)


def test_a_jitted_function_may_draw_from_its_own_generator():
    jump = numba.njit(lambda: 1.0 * (np.random.random() < 1e-9))
    sde = SDE(lambda t, y: jump() - y, decay)
    assert "compiled extension" in sdesolve.explain(sde, torch.ones(3, 2), [0, 1]).reason


@pytest.mark.parametrize(
    "rate",
    [
        lambda self: self.table["time"] * self.table["input"],
        lambda self: 1.0 if self.mode == "train" else 2.0,
        lambda self: getattr(self, "rate", 1.0),
        lambda self: torch.ones(2, device=next(self.parameters()).device),
    ],
)
def test_strings_and_named_lookups_do_not_reach_the_rest_of_a_model(rate):
    class Model(sdesolve.SDEIto):
        def __init__(self):
            super().__init__("diagonal")
            self.net, self.batches = nn.Linear(2, 2), itertools.count()
            self.table, self.mode = {"time": 1.0, "input": 1.0}, "train"

        def f(self, t, y):
            return -y * rate(self)

        g = f

        def fit(self):
            return time.time()

    assert sdesolve.explain(Model(), torch.ones(3, 2), [0, 1], method="euler").tier == "trajectory"


@pytest.mark.parametrize(
    "find",
    [
        lambda model: next(model.children()),
        lambda model, name="net": model.get_submodule(name),
        lambda model, name="et": getattr(model, "n" + name),
        lambda model, name="net": getattr(model, name, "absent"),
        lambda model, name="net": getattr(model.to("cpu"), name),
    ],
)
def test_a_layer_that_is_found_without_its_name_is_watched(find):
    def make():
        model = Holder(decay)
        model.net = Holder(in_a_closure(decay))
        return lambda t, y: find(model)(t, y)

    assert_as_plain_stepping(make)


def test_a_long_log_that_is_switched_on_again_is_written_to():
    log = types.SimpleNamespace(on=False, times=[0.0] * 5000)

    def f(t, y):
        if log.on:
            log.times.append(t)
        return -2.5 * y.sinh().asinh().abs()

    for log.on in (False, True):
        solved(f, decay, torch.ones(3, 2))
    assert len(log.times) == 5000 + STEPS
