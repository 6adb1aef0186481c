"""The names that a function's code may look up, read from its bytecode."""

from __future__ import annotations

import dis
import functools
import re
import types
from collections.abc import Sequence
from typing import NamedTuple

MODULE_TABLES = "_modules", "_parameters", "_buffers"

ANY_ATTRIBUTE = {"getattr", "setattr", "vars", "attrgetter", "methodcaller", "asdict", "astuple"}
ANY_ATTRIBUTE |= {"__dict__", "__getattribute__"}
"""Code that uses one of these may reach any attribute."""

ANY_LAYER = {"children", "modules", "parameters", "buffers", "get_submodule", "get_parameter", "get_buffer"}
ANY_LAYER |= {"named_children", "named_modules", "named_parameters", "named_buffers", *MODULE_TABLES}
ANY_LAYER |= {"train", "eval", "state_dict", "functional_call"}
"""Code that uses one of these may reach any of a module's layers, parameters and buffers."""

ANY_VARIABLE = {"globals", "eval", "exec"}
"""Code that uses one of these may reach any of its globals."""

_LITERAL_CALL = re.compile(r"LOAD_GLOBAL LOAD_\w+ (LOAD_ATTR )*LOAD_CONST (?P<default>LOAD_\w+ )?CALL")


class Lookups(NamedTuple):
    variables: frozenset[str]
    attributes: frozenset[str]
    imports: frozenset[str]
    stores: frozenset[str]  # the attributes, variables and string keys that it may assign to


def _is_literal_getattr(instructions: Sequence[dis.Instruction]) -> bool:
    """Whether they begin with a call such as `getattr(self.config, "rate", 1.0)`, which names its attribute."""
    match = _LITERAL_CALL.match(" ".join(x.opname for x in instructions))
    if instructions[0].argval != "getattr" or match is None:
        return False
    # One instruction may load two variables, and the call may be a method's. Either shows in the count of arguments.
    call = instructions[match[0].count(" ")]
    return call.arg == (3 if match["default"] else 2)


@functools.lru_cache(4096)
def lookups_of(code: types.CodeType) -> Lookups:
    """The names that some code may look up. A string may name an attribute."""
    strings = {x for x in code.co_consts if isinstance(x, str) and x.isidentifier()}
    variables, attributes, imports = set(), strings - ANY_ATTRIBUTE, set()
    instructions = list(dis.get_instructions(code))
    for n, instruction in enumerate(instructions):
        name = instruction.argval
        if instruction.opname == "IMPORT_NAME":
            imports |= {name, name.partition(".")[0]}
        elif instruction.opcode in dis.hasname and instruction.opname.endswith(("GLOBAL", "NAME")):
            variables.add(name)
            if (name in ANY_ATTRIBUTE or name in ANY_LAYER) and not _is_literal_getattr(instructions[n : n + 12]):
                attributes.add(name)
        elif instruction.opcode in dis.hasname:
            attributes.add(name)
    if "__import__" in variables or "import_module" in variables | attributes:
        imports |= strings
    if variables & {"eval", "exec"}:
        attributes.add("getattr")
    stores = {x.argval for x in instructions if x.opname in ("STORE_ATTR", "STORE_GLOBAL", "STORE_DEREF")}
    if any(x.opname == "STORE_SUBSCR" for x in instructions) or "setattr" in variables:
        stores |= strings
    for nested in (lookups_of(x) for x in code.co_consts if isinstance(x, types.CodeType)):
        variables |= nested.variables
        attributes |= nested.attributes
        imports |= nested.imports
        stores |= nested.stores
    return Lookups(frozenset(variables), frozenset(attributes), frozenset(imports), frozenset(stores))
