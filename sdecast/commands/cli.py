"""What the commands share: flags, and errors without tracebacks. Nothing here imports torch or xarray."""

import argparse
import errno
import json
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
from jsonargparse import ArgumentParser, Namespace

from . import values
from .settings_file import Entry, read_entries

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
    "--config": {
        "action": "config",
        "metavar": "FILE",
        "help": "A YAML or JSON file of settings. Flags override it.",
    },
}


class Gather(argparse.Action):
    """A list that grows if its flag is repeated. Its first use replaces a default, or a file's entry."""

    used = False

    def __call__(self, parser: Any, namespace: Any, values: Any, option_string: str | None = None) -> None:
        earlier = getattr(namespace, self.dest, []) if self.used else []
        setattr(namespace, self.dest, [*earlier, *values])
        self.used = True


BY_NAME: dict[str, Any] = {"type": values.text, "nargs": "+", "action": Gather, "metavar": "NAME=X,..."}
"""The options of a flag such as --above t2m=300,305."""

_READERS: dict[Any, Callable[[Any], Any]] = {
    int: values.whole,
    int | None: values.whole,
    float: values.number,
    float | None: values.number,
    bool: values.truth,
    bool | None: values.truth,
    tuple[int, ...]: values.wholes,
    int | list[int] | None: values.whole_or_wholes,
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
            continue
        text = (helps.get(field.name) or "") + ("" if value is None else _default(value))
        flags[flag] = {"type": field.type, "default": argparse.SUPPRESS, "help": text.strip().replace("%", "%%")}
    return flags


def _default(value: Any) -> str:
    return f" Default: {','.join(map(str, value)) if isinstance(value, tuple | list) else value}."


class Parser(ArgumentParser):
    """A command's parser. The options in `flags` add to or override those in FLAGS."""

    def __init__(self, command: str, description: str | None, flags: Flags):
        plain = argparse.HelpFormatter  # jsonargparse's own would print the readers as types.
        super().__init__(prog=f"sdecast {command}", description=description, print_config=None, formatter_class=plain)
        self.flags = {flag: FLAGS.get(flag, {}) | options for flag, options in flags.items()}
        for flag, options in self.flags.items():
            options = dict(options)
            if options.get("type") in _READERS:
                options["type"] = _READERS[options["type"]]
            if options.get("default") not in (None, argparse.SUPPRESS):
                options["help"] = options.get("help", "") + _default(options["default"])
            self.add_argument(flag, **options)

    def keywords(self, argv: Sequence[str] | None) -> dict[str, Any]:
        """The command's keywords. A flag overrides the --config file, wherever it stands, and the file a default."""
        argv = sys.argv[1:] if argv is None else argv
        if "--config" in self.flags:
            finder = argparse.ArgumentParser(self.prog, add_help=False, allow_abbrev=False)
            finder.add_argument("--config", action="append", default=[])
            found, others = finder.parse_known_args(argv)
            if len(found.config) > 1:
                raise ValueError("--config was given twice. Put the settings in one file.")
            for file in found.config:
                Path(file).expanduser().stat()  # jsonargparse would take a mistyped name for the settings themselves.
                argv = ["--config", str(Path(file).expanduser()), *others]
        arguments = self.parse_args(argv).as_dict()
        arguments.pop("config", None)
        return {name: value.expanduser() if isinstance(value, Path) else value for name, value in arguments.items()}

    def parse_path(self, path: Any, *_: Any, **options: Any) -> Namespace:
        """What the config action reads. Each entry is parsed by itself, so that an error can name its line."""
        allowed = [flag for flag in self.flags if flag.startswith("--") and flag != "--config"]
        by_name = [flag for flag in allowed if self.flags[flag].get("metavar") == BY_NAME["metavar"]]
        settings, seen = Namespace(), set()
        for entry in read_entries(Path(path), allowed, by_name):
            if entry.flag in seen:
                raise ValueError(f"{entry.where} is set twice. Keep one.")
            seen.add(entry.flag)
            if entry.value is None and NoneType not in get_args(self.flags[entry.flag].get("type")):
                continue
            key, exits, self.exit_on_error = entry.flag[2:].replace("-", "_"), self.exit_on_error, False
            try:
                settings[key] = self.parse_string(json.dumps({key: self._shaped(entry)}), **options)[key]
            except (argparse.ArgumentTypeError, argparse.ArgumentError) as error:
                raise ValueError(f"{entry.where}: {' '.join(str(error).split())}") from None
            finally:
                self.exit_on_error = exits
        return settings

    def _shaped(self, entry: Entry) -> Any:
        """A list for a flag that takes several words, and one text for a flag that takes one."""
        options = self.flags[entry.flag]
        if entry.value is None:
            return None
        words = [entry.value] if isinstance(entry.value, str) else entry.value
        if "nargs" in options:
            return words
        if options.get("action") == "store_true":
            return values.truth(entry.value)
        if _READERS.get(options.get("type")) is values.whole_or_wholes:
            return entry.value
        return ",".join(words)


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
            arguments = parser.keywords(argv)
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
