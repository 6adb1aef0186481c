"""What the commands share: flags, and errors without tracebacks. Nothing here imports torch or xarray."""

import argparse
import errno
import os
import sys
import warnings
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import fields, is_dataclass
from pathlib import Path
from types import NoneType
from typing import Any, get_args

import docstring_parser
from jsonargparse import ArgumentParser

from .settings_file import read_settings, typed

USER_ERRORS = (ValueError, OSError, MemoryError, FloatingPointError)

Flags = dict[str, dict[str, Any]]
FLAGS: Flags = {
    "model": {"type": str, "metavar": "MODEL", "help": "A training run's --out folder, or a packaged model: sqg."},
    "--data": {"type": str, "nargs": "+", "metavar": "PATH", "help": "NetCDF, GRIB, Zarr, folders or patterns."},
    "--leads": {
        "type": str,
        "metavar": "LEADS",
        "help": "Lead times, such as 15min,6h,5d, or ranges such as 1h..5d and 0h..15d/6h.",
    },
    "--members": {"type": int, "metavar": "N", "help": "The size of each ensemble."},
    "--method": {"type": str, "metavar": "NAME", "help": "The solver's scheme. By default, the model's own."},
    "--dt": {"type": str, "metavar": "STEP", "help": "The solver's step, such as 10min. By default, the model's own."},
    "--seed": {"type": int, "default": 0, "metavar": "N", "help": "Fixes the noise."},
    "--device": {"type": str, "default": "auto", "help": "auto, cpu, cuda, cuda:1, ..."},
    "--out": {"type": Path, "metavar": "FILE", "help": "The output, whose name ends in .nc or .zarr."},
    "--overwrite": {"action": "store_true", "help": "Replace an existing output."},
    "--config": {"type": Path, "metavar": "FILE", "help": "A YAML or JSON file of these settings. Flags override it."},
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
            flags[flag] = {"type": field.type, "default": argparse.SUPPRESS, "help": text}
    return flags


class Parser(ArgumentParser):
    """A parser that remembers its `flags`, so that a configuration file can be read by them."""

    flags: Flags


def new_parser(command: str, description: str | None, flags: Flags) -> Parser:
    """A parser with `flags`, whose options add to or override those in FLAGS."""
    flags = {flag: FLAGS.get(flag, {}) | options for flag, options in flags.items()}
    if "--config" in flags:
        flags["--config"] = FLAGS["--config"]
    return _parser(f"sdecast {command}", description, flags)


def _parser(prog: str, description: str | None, flags: Flags) -> Parser:
    parser = Parser(prog=prog, description=description)
    parser.flags = flags
    for flag, options in flags.items():
        parser.add_argument(flag, **options)
    return parser


def parse(parser: Parser, argv: Sequence[str] | None) -> dict[str, Any]:
    """The command's keywords. A flag overrides the --config file, wherever it stands, and the file a default."""
    if "--config" in parser.flags:
        finder = argparse.ArgumentParser(parser.prog, add_help=False)
        finder.add_argument("--config", type=Path, action="append", default=[])
        if len(files := finder.parse_known_args(argv)[0].config) > 1:
            raise ValueError("--config was given twice. Put the settings in one file.")
        for file in files:
            flags = dict(parser.flags)
            allowed = [flag for flag in flags if flag.startswith("--") and flag != "--config"]
            for flag, setting in read_settings(file, allowed).items():
                if setting.value is not None or NoneType in get_args(flags[flag].get("type")):
                    flags[flag] = flags[flag] | {"default": typed(setting, flags[flag]), "required": False}
            parser = _parser(parser.prog, parser.description, flags)
    arguments = parser.parse_args(argv).as_dict()
    arguments.pop("config", None)
    return {name: value.expanduser() if isinstance(value, Path) else value for name, value in arguments.items()}


def _ranks_joined() -> AbstractContextManager[None]:
    if "WORLD_SIZE" not in os.environ:
        return nullcontext()
    from ..storage.ranks import joined

    return joined()


def _explain(error: Exception) -> str:
    if isinstance(error, OSError) and error.errno in (errno.ENOSPC, errno.EDQUOT):
        where = f" while writing {error.filename}" if error.filename else ""
        return f"The disk is full{where}. What was saved before is intact. Free some space, or choose another --out."
    return str(error) or type(error).__name__


def run(parser: Parser, command: Callable[..., None], argv: Sequence[str] | None) -> None:
    """Call `command` with the parsed flags as keywords. Set SDECAST_DEBUG=1 to see tracebacks."""
    with warnings.catch_warnings():
        warnings.showwarning = lambda message, *_, **__: print(f"{parser.prog}: warning: {message}", file=sys.stderr)
        try:
            arguments = parse(parser, argv)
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
