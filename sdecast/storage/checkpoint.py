"""The state of an unfinished run: one safetensors file, with its plain values as JSON in the header."""

import json
from pathlib import Path
from typing import Any

import safetensors
import safetensors.torch
from torch import Tensor

from .files import new_file

NAME = "checkpoint.safetensors"
FORMAT, VERSION = "sdecast-checkpoint", 1


def write(folder: Path, record: dict[str, Any], groups: dict[str, dict[str, Tensor]]) -> None:
    """Replace the folder's checkpoint in one step, so that a kill or a full disk leaves the last one."""
    tensors = {f"{group}/{name}": x.cpu().contiguous() for group, named in groups.items() for name, x in named.items()}
    header = json.dumps({"format": FORMAT, "version": VERSION} | record, default=lambda number: number.item())
    with new_file(folder / NAME) as temporary:
        temporary.write_bytes(safetensors.torch.save(tensors, {"record": header}))


def read(folder: Path) -> tuple[dict[str, Any], dict[str, dict[str, Tensor]]]:
    groups: dict[str, dict[str, Tensor]] = {}
    try:
        with safetensors.safe_open(folder / NAME, "pt") as file:
            record = json.loads((file.metadata() or {})["record"])
            for key in file.keys():  # noqa: SIM118
                group, name = key.split("/", 1)
                groups.setdefault(group, {})[name] = file.get_tensor(key).clone()
    except (safetensors.SafetensorError, KeyError, ValueError) as error:
        raise ValueError(f"{folder / NAME} is damaged, or is no checkpoint of sdecast's: {error}") from error
    if (record.get("format"), record.get("version")) != (FORMAT, VERSION):
        raise ValueError(f"{folder / NAME} has version {record.get('version')}, and this sdecast reads {VERSION}.")
    return record, groups
