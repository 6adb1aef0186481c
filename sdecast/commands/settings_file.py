"""The spellings that a configuration file may have, beyond those that jsonargparse reads by itself."""

import difflib
import json
from collections.abc import Collection, Iterator
from dataclasses import dataclass
from pathlib import Path

import yaml

MOST_BYTES = 2**20
_NULLS = ("", "~", "null", "none")


@dataclass(frozen=True)
class Entry:
    """A flag and its text, which is None if it was left empty. `where` names the file, the line and the key."""

    flag: str
    value: str | list[str] | None
    where: str


def read_entries(path: Path, flags: Collection[str], by_name: Collection[str]) -> Iterator[Entry]:
    """The entries of a YAML or JSON file. The flags `by_name` take NAME=X,Y, which a file may also nest."""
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
        raise ValueError(f"{path}{line} is not YAML or JSON: {error.problem}.") from None
    except (yaml.YAMLError, RecursionError) as error:
        raise ValueError(f"{path} is not YAML or JSON: {str(error).splitlines()[0]}.") from None
    if root is not None and not isinstance(root, yaml.MappingNode):
        raise ValueError(f"{path} must hold entries such as 'seed: 3', with a space after the colon.")

    def walk(mapping: yaml.MappingNode, prefix: str) -> Iterator[Entry]:
        for key, node in mapping.value:
            name = prefix + str(key.value).strip().removeprefix("--")
            flag = "--" + name.lower().replace("_", "-")
            where = f"{path}, line {key.start_mark.line + 1}: {name}"
            nested = isinstance(node, yaml.MappingNode)
            if flag in by_name and nested:
                yield Entry(flag, [_named(inner, value, where) for inner, value in node.value], where)
            elif flag in flags:
                yield Entry(flag, _value(node, where), where)
            elif not any(other.startswith(f"{flag}.") for other in flags):
                close = difflib.get_close_matches(flag, flags, 1)
                hint = f"Did you mean {close[0][2:].replace('-', '_')}?" if close else "--help lists them."
                raise ValueError(f"{where} is not a setting. {hint}")
            elif nested:
                yield from walk(node, f"{name}.")
            elif _value(node, where) is not None:
                raise ValueError(f"{where} needs indented entries under it.")

    return iter(()) if root is None else walk(root, "")


def _value(node: yaml.Node, where: str) -> str | list[str] | None:
    if isinstance(node, yaml.ScalarNode):
        return None if not node.style and node.value.lower() in _NULLS else node.value.strip()
    if isinstance(node, yaml.SequenceNode) and all(isinstance(item, yaml.ScalarNode) for item in node.value):
        return [item.value.strip() for item in node.value]
    raise ValueError(f"{where} takes a value or a list of values, but has entries under it. Check the indentation.")


def _named(key: yaml.Node, node: yaml.Node, where: str) -> str:
    value = _value(node, where) or ""
    return f"{key.value}={value if isinstance(value, str) else ','.join(value)}"
