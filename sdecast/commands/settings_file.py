"""A command's settings in a YAML or JSON file. Each value is read as the text that its flag would be given."""

import difflib
import json
from collections.abc import Collection, Iterator
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from types import NoneType, UnionType
from typing import Any, Union, get_args, get_origin

import yaml
from jsonargparse import ArgumentError, ArgumentParser

MOST_BYTES = 2**20
_NULLS = ("", "~", "null", "none")
_WORDS = {int: "a whole number", float: "a number such as 0.001 or 1e-3", bool: "true or false"}


@dataclass(frozen=True)
class Setting:
    """`value` is None if the entry was left empty. `where` names the file, the line and the key."""

    value: str | list[str] | None
    where: str


def read_settings(path: Path, flags: Collection[str]) -> dict[str, Setting]:
    """The file's entries by flag. Keys may have dashes or underscores, and be nested or dotted."""
    with path.expanduser().open("rb") as file:
        content = file.read(MOST_BYTES + 1)
    if len(content) > MOST_BYTES:
        raise ValueError(f"{path} is over {MOST_BYTES:,} bytes, which is too long for a configuration file.")
    try:
        text = content.decode(json.detect_encoding(content))
        root = yaml.compose(text.expandtabs(2).replace("\N{NO-BREAK SPACE}", " "), yaml.BaseLoader)
    except UnicodeDecodeError:
        raise ValueError(f"{path} is not Unicode text. Save it as UTF-8.") from None
    except yaml.MarkedYAMLError as error:
        line = f", line {error.problem_mark.line + 1}" if error.problem_mark else ""
        hint = " Indent with spaces alone, or tabs alone." if "\n\t" in text and "\n " in text else ""
        raise ValueError(f"{path}{line} is not YAML or JSON: {error.problem}.{hint}") from None
    except (yaml.YAMLError, RecursionError) as error:
        raise ValueError(f"{path} is not YAML or JSON: {str(error).splitlines()[0]}.") from None
    if root is None:
        return {}
    if not isinstance(root, yaml.MappingNode):
        raise ValueError(f"{path} must hold entries such as 'seed: 3', with a space after the colon.")
    settings: dict[str, Setting] = {}
    for flag, setting in _entries(root, "", path, flags):
        if flag in settings:
            raise ValueError(f"{setting.where} is set twice. Keep one.")
        settings[flag] = setting
    return settings


def _entries(
    mapping: yaml.MappingNode, prefix: str, path: Path, flags: Collection[str]
) -> Iterator[tuple[str, Setting]]:
    for key, node in mapping.value:
        place = f"{path}, line {key.start_mark.line + 1}"
        if not isinstance(key, yaml.ScalarNode):
            raise ValueError(f"{place}: a setting's name must be plain text.")
        name = prefix + key.value.strip().removeprefix("--")
        flag, where = "--" + name.lower().replace("_", "-"), f"{place}: {name}"
        if flag in flags:
            yield flag, Setting(_value(node, where), where)
        elif not (inner := [other for other in flags if other.startswith(f"{flag}.")]):
            close = difflib.get_close_matches(flag, flags, 1)
            hint = f"Did you mean {close[0][2:].replace('-', '_')}?" if close else "--help lists them."
            raise ValueError(f"{place}: {name!r} is not a setting. {hint}")
        elif isinstance(node, yaml.MappingNode):
            yield from _entries(node, f"{name}.", path, flags)
        elif _value(node, where) is not None:
            raise ValueError(f"{where} needs indented entries under it, such as {inner[0].rpartition('.')[2]}.")


def _value(node: yaml.Node, where: str) -> str | list[str] | None:
    if isinstance(node, yaml.ScalarNode):
        return None if not node.style and node.value.lower() in _NULLS else node.value.strip()
    if isinstance(node, yaml.SequenceNode) and all(isinstance(item, yaml.ScalarNode) for item in node.value):
        return [item.value.strip() for item in node.value]
    raise ValueError(f"{where} takes a value or a list of values, but has entries under it. Check the indentation.")


def typed(setting: Setting, options: dict[str, Any]) -> Any:
    """A file's value as the flag with these `options` would read it."""
    if setting.value is None:
        return None
    kind = bool if options.get("action") == "store_true" else options.get("type", str)
    items = [setting.value] if isinstance(setting.value, str) else setting.value
    kinds = get_args(kind) if get_origin(kind) in (Union, UnionType) else (kind,)
    lists = [each for each in kinds if get_origin(each) in (tuple, list)]
    singles = [each for each in kinds if each not in (*lists, NoneType)]
    if int in (*singles, *(get_args(each)[0] for each in lists)):
        items = [_whole(item) for item in items]
    if "nargs" in options:
        value: Any = items
    elif lists and (not singles or isinstance(setting.value, list) or "," in setting.value):
        value = f"[{', '.join(items)}]"
    else:
        value = ",".join(items)
    reader = ArgumentParser(exit_on_error=False)
    reader.add_argument("--value", type=kind, **{key: options[key] for key in ("nargs", "choices") if key in options})
    try:
        return reader.parse_object({"value": value}).value
    except ArgumentError:
        words = [_WORDS.get(each, "text") for each in singles]
        words += [f"a list, each entry {_WORDS.get(get_args(each)[0], 'text')}" for each in lists]
        needed = " or ".join(map(str, options.get("choices", words)))
        raise ValueError(f"{setting.where} is {setting.value!r}, but must be {needed}.") from None


def _whole(text: str) -> str:
    """Whole numbers are also typed as 1e4 or 3.0."""
    with suppress(ValueError):
        if (number := float(text)).is_integer() and abs(number) < 2**53:
            return str(int(number))
    return text
