"""What the commands share: flags, and errors without tracebacks. Nothing here imports torch or xarray."""

import errno
import os
import sys
import warnings
from argparse import SUPPRESS
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import fields, is_dataclass
from pathlib import Path
from typing import Any

import docstring_parser
from jsonargparse import ArgumentParser

USER_ERRORS = (ValueError, OSError, MemoryError, FloatingPointError)

Flags = dict[str, dict[str, Any]]
FLAGS: Flags = {
    "model": {"type": Path, "metavar": "MODEL", "help": "A training run's --out folder, or a packaged model: sqg."},
    "--data": {"type": str, "nargs": "+", "metavar": "PATH", "help": "NetCDF files, Zarr stores or glob patterns."},
    "--leads": {"type": str, "metavar": "LEADS", "help": "Lead times, such as 15min,1h,6h,5d."},
    "--members": {"type": int, "metavar": "N", "help": "The size of each ensemble."},
    "--method": {"type": str, "metavar": "NAME", "help": "The solver's scheme. By default, the model's own."},
    "--dt": {"type": str, "metavar": "STEP", "help": "The solver's step, such as 10min. By default, the model's own."},
    "--seed": {"type": int, "default": 0, "metavar": "N", "help": "Fixes the noise."},
    "--device": {"type": str, "default": "auto", "help": "auto, cpu, cuda, cuda:1, ..."},
    "--out": {"type": Path, "metavar": "FILE", "help": "The output, whose name ends in .nc or .zarr."},
    "--overwrite": {"action": "store_true", "help": "Replace an existing output."},
}


def flags_of(defaults: Any, prefix: str = "--") -> Flags:
    """A flag for each field of a dataclass instance, with its type, and a help made of its Args entry and value.

    The command gets only those that were given, and the fields of a nested dataclass as a nested dict.
    """
    helps = {entry.arg_name: entry.description for entry in docstring_parser.parse(defaults.__doc__ or "").params}
    flags: Flags = {}
    for field in fields(defaults):
        flag, value = prefix + field.name.replace("_", "-"), getattr(defaults, field.name)
        if is_dataclass(value):
            flags |= flags_of(value, f"{flag}.")
        else:
            shown = "" if value is None else f" Default: {list(value) if isinstance(value, tuple) else value}."
            text = f"{helps.get(field.name) or ''}{shown}".strip().replace("%", "%%")
            flags[flag] = {"type": field.type, "default": SUPPRESS, "help": text}
    return flags


def new_parser(command: str, description: str | None, flags: Flags) -> ArgumentParser:
    """A parser with `flags`, whose options add to or override those in FLAGS."""
    parser = ArgumentParser(prog=f"sdecast {command}", description=description)
    for flag, options in flags.items():
        parser.add_argument(flag, **FLAGS.get(flag, {}) | options)
    return parser


def _ranks_joined() -> AbstractContextManager[None]:
    if "WORLD_SIZE" not in os.environ:
        return nullcontext()
    from .ranks import joined

    return joined()


def _explain(error: Exception) -> str:
    if isinstance(error, OSError) and error.errno in (errno.ENOSPC, errno.EDQUOT):
        where = f" while writing {error.filename}" if error.filename else ""
        return f"The disk is full{where}. What was saved before is intact. Free some space, or choose another --out."
    return str(error) or type(error).__name__


def run(parser: ArgumentParser, command: Callable[..., None], argv: Sequence[str] | None) -> None:
    """Call `command` with the parsed flags as keywords. Set SDECAST_DEBUG=1 to see tracebacks."""
    arguments = parser.parse_args(argv).as_dict()
    arguments.pop("config", None)
    with warnings.catch_warnings():
        warnings.showwarning = lambda message, *_, **__: print(f"{parser.prog}: warning: {message}", file=sys.stderr)
        try:
            with _ranks_joined():
                command(**arguments)
        except USER_ERRORS as error:
            if os.environ.get("SDECAST_DEBUG"):
                raise
            print(f"{parser.prog}: error: {_explain(error)}", file=sys.stderr)
            raise SystemExit(1) from None
        except KeyboardInterrupt:
            print(f"{parser.prog}: interrupted", file=sys.stderr)
            raise SystemExit(130) from None
