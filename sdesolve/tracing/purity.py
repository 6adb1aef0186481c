"""Is a function pure, and is it unchanged? Fusion, CUDA graphs and the adjoint all ask here.

A `Snapshot` holds the state of all that a function can reach. Compared after a call, it shows whether the call had a
side effect. Written back, it undoes the call, or lets the call be made again as it was made before.
"""

from __future__ import annotations

import contextlib
import gc
from collections.abc import Iterable, Iterator, Sequence
from itertools import chain
from typing import Any

import torch
from torch import Tensor

from .names import lookups_of
from .reach import LASTING, MAX_OBJECTS, OPAQUE, Reach
from .states import (
    ABSENT,
    CONTENTS,
    GENERATOR,
    HISTORY,
    HOLDERS,
    KINDS,
    LENGTH,
    TENSOR,
    TRAINABLE,
    Kind,
    Saved,
    identical,
    interchangeable,
    same_values,
    saved_items,
)

_LARGEST_BUFFER = 1 << 14
"""A tensor with more elements is taken for data, which a function announces before it writes to them."""

_GLANCE = 1000
"""Objects that are looked at when code that has been looked at in full is called again."""

_familiar: set[tuple] = set()
"""The nearest code of each function that a full look has found pure."""


class Snapshot:
    """The state of what `roots` can reach. With `glance`, only its nearest part, if the code is known to be pure.

    Tensors count by their versions, and torch's global generators not at all, until they are kept by name: another
    thread may be drawing from them.
    """

    def __init__(self, roots: Iterable[Any], glance: bool = False, long_lived: bool = False) -> None:
        """One that is `long_lived` lets go of unnamed attributes: an earlier solve's result may be among them."""
        self._long_lived = long_lived
        self._reach = Reach(roots)
        self._kept: dict[int, Saved] = {}
        self._histories: dict[int, Saved] = {}
        self._parameters: list[Tensor] = []
        self._sums: list[Tensor] = []
        self._code: tuple = ()
        self.whole = self._reach.walk(_GLANCE, thorough=False)
        if not self.whole:
            self._code = tuple([function.__code__ for function in self.objects("function")])
        if self.whole or (glance and self._code in _familiar):
            self._save()
        else:
            self.complete()

    def complete(self) -> None:
        """Turn a glance into a full look. Nothing may have changed since."""
        self.whole = True
        if not self._reach.walk(MAX_OBJECTS, thorough=True):
            self._reach.found["excess"].append(None)
        self._save()

    def _save(self) -> None:
        if self._long_lived:
            self._reach.leave_out_unnamed()
        found = self._reach.found
        self._saved = [
            Saved(kind, objects, list(map(kind.read, objects)))
            for name, kind in KINDS.items()
            if (objects := found.get(name))
        ]
        if logs := [x for x in self._reach.long if isinstance(x, list | dict)]:  # which a glance does not look into
            self._saved.append(Saved(LENGTH, logs, list(map(len, logs))))
        self._holders = [*found.get("mapping", ()), *found.get("cell", ())]
        self._holders += gc.get_referents(*map(vars, found.get("class", ())))  # each class's own dictionary
        self._held = self._read_holders()
        self._empty_memos = [memo for memo in found.get("memo", ()) if not memo.cache_info().currsize]

    def _read_holders(self) -> list[Any]:
        """All that dictionaries, cells and classes hold, without a step of Python for each."""
        return [*gc.get_referents(*self._holders), *chain.from_iterable(self._reach.found.get("mapping", ()))]

    def found_pure(self) -> None:
        """Let later snapshots of the same code glance."""
        if self._code and self.whole:
            if len(_familiar) > 256:
                _familiar.clear()
            _familiar.add(self._code)

    @property
    def lasting(self) -> str | None:
        """Why a call might not be undone."""
        if self._reach.found.get("excess"):
            return f"it can reach more than {MAX_OBJECTS:,} Python objects"
        return self._reaches(LASTING)

    @property
    def opaque(self) -> str | None:
        """Why a call might depend on something that no snapshot or recording shows."""
        return self._reaches(OPAQUE)

    def _reaches(self, kinds: Iterable[str]) -> str | None:
        for kind in kinds:
            if objects := self._reach.found.get(kind):
                return f"it can reach {self._name_of(objects[0])} ({kind})"
        return None

    def objects(self, kind: str) -> Sequence[Any]:
        """Those of one kind, such as "tensor" or "array"."""
        return self._reach.found.get(kind, ())

    def holds(self, x: Any) -> bool:
        return id(x) in self._reach.seen

    def may_replace(self, tensors: Iterable[Tensor]) -> bool:
        """Whether the code assigns to a name that holds one of these."""
        stores = {name for function in self.objects("function") for name in lookups_of(function.__code__).stores}
        if not stores:
            return False
        held = {id(scope[name]) for scope in self._scopes() for name in scope.keys() & stores}
        return any(id(x) in held for x in tensors)

    def keep_contents(self, x: Tensor) -> None:
        """Save the values of a tensor that may be about to change, and what its gradient would flow to."""
        overlapping = x.layout != torch.strided or (0 in x.stride() and x.numel() > 1)
        if id(x) not in self._kept and not overlapping and TENSOR.read(x):
            self._kept[id(x)] = Saved(CONTENTS, [x], [CONTENTS.read(x)])
            base = x if x._base is None else x._base
            if id(base) not in self._histories:
                self._histories[id(base)] = Saved(HISTORY, [base], [HISTORY.read(base)])

    def keep_generators(self, device: torch.device) -> None:
        """Save torch's global generators, for the CPU and for a device."""
        generators = [torch.default_generator]
        if device.type == "cuda":
            generators.append(torch.cuda.default_generators[device.index])
        for generator in generators:
            if id(generator) not in self._kept:
                self._kept[id(generator)] = Saved(GENERATOR, [generator], [GENERATOR.read(generator)])

    def keep_torch_state(self, device: torch.device) -> None:
        """Save what torch operations may change without a word: its generators, and buffers such as running means."""
        self.keep_generators(device)
        for x in self.objects("tensor"):
            if not x.requires_grad and x.numel() <= _LARGEST_BUFFER:
                self.keep_contents(x)
        for module in self.objects("TorchScript function"):
            for x in module.buffers() if isinstance(module, torch.nn.Module) else ():
                self.keep_contents(x)

    def change(self) -> str | None:
        """One thing that differs from when it was saved, in words that complete "because ..."."""
        holders_alike = identical(self._read_holders(), self._held)
        for saved in (*self._kept.values(), *self._saved):
            if holders_alike and saved.kind in HOLDERS:
                continue
            for x, state in saved.changed():
                if saved.kind is GENERATOR:
                    return "it draws random numbers"
                if saved.kind in (TENSOR, CONTENTS):
                    return f"it changes {self._name_of(x)} in place"
                return f"it changes {self._changed_name(saved.kind, x, state)} each time it is called"
        return None

    def keep_parameters(self) -> None:
        """Save which tensors need gradients, and their sums, which show a write through `.data` as no version does."""
        leaves = [x for x in self.objects("tensor") if x.is_leaf]
        self._saved.append(Saved(TRAINABLE, leaves, list(map(TRAINABLE.read, leaves))))
        self._parameters = [x for x in leaves if x.requires_grad]
        self._sums = self._parameter_sums()

    def _parameter_sums(self) -> list[Tensor]:
        return [x.detach().sum() for x in self._parameters]

    def lost_tensors(self) -> bool:
        """Whether a tensor's version shows a write that `restore` cannot take back."""
        changed = [x for saved in self._saved if saved.kind is TENSOR for x, _ in saved.changed()]
        return any(id(x) not in self._kept or x.requires_grad for x in changed)

    def stale_tensors(self) -> bool:
        """The same, or else a parameter's sum does."""
        return self.lost_tensors() or not all(map(same_values, self._sums, self._parameter_sums()))

    def restore(self) -> bool:
        """Write back all that has changed. Returns whether this wrote to the memory of a tensor or an array."""
        overwritten = False
        for saved in (*reversed(self._kept.values()), *self._saved):
            on_device = saved.kind is CONTENTS and not saved.objects[0].is_cpu  # where they are not compared
            changed = zip(saved.objects, saved.states, strict=True) if on_device else saved.changed()
            for x, state in changed:
                saved.kind.write(x, state)
                overwritten |= saved.kind in (CONTENTS, KINDS["array"])
        return overwritten

    def undo(self) -> None:
        """Leave things as if the calls since the snapshot had not been made."""
        for saved in self._histories.values():
            for x, history in saved.changed():
                HISTORY.write(x, history)
        self.restore()
        for memo in self._empty_memos:
            memo.cache_clear()

    @contextlib.contextmanager
    def reinstated(self) -> Iterator[bool]:
        """Go back to the saved state for a while, and then return to the present one. Gives what `restore` does."""
        every = [saved for saved in (*self._kept.values(), *self._saved) if saved.kind is not TENSOR]
        present = Snapshot(())
        present._saved = [Saved(kind, objects, list(map(kind.read, objects))) for kind, objects, _ in every]
        present._kept = {n: saved for n, saved in enumerate(present._saved) if saved.kind is CONTENTS}
        try:
            yield self.restore()
        finally:
            present.restore()

    def fingerprint(self) -> list[Any]:
        """Plain data that are equal only for the same code in the same Python state. Tensors' values do not count."""
        if not self.whole:
            self.complete()
        return self._reach.fingerprint()

    def _changed_name(self, kind: Kind, x: Any, state: Any) -> str:
        if kind in (KINDS["mapping"], KINDS["names"], KINDS["class"]):
            before, now = saved_items(state), saved_items(kind.read(x))
            for key in (*now, *before):
                if isinstance(key, str) and not interchangeable(now.get(key, ABSENT), before.get(key, ABSENT)):
                    return repr(key)
        return self._name_of(x)

    def _scopes(self) -> list[dict[Any, Any]]:
        """The dictionaries, globals and closures in reach. A closure is given by its cells, and by their contents."""
        scopes = [*self.objects("mapping"), *(names.scope for names in self.objects("names"))]
        for function in self.objects("function"):
            cells = dict(zip(function.__code__.co_freevars, function.__closure__ or (), strict=True))
            scopes += [cells, {name: x for name, cell in cells.items() for x in KINDS["cell"].read(cell)}]
        return scopes

    def _name_of(self, x: Any) -> str:
        """The variable or attribute that holds an object."""
        for scope in self._scopes():
            for name, value in list(scope.items()):
                if value is x and isinstance(name, str):
                    return repr(name)
        return repr(x.__name__) if isinstance(getattr(x, "__name__", None), str) else f"a {type(x).__name__}"
