"""A model on disk: safetensors weights and one JSON file. Loading runs no pickle."""

import hashlib
import json
from dataclasses import asdict
from os import PathLike
from pathlib import Path
from typing import Any

import safetensors.torch
import torch

from ..config.checks import pick_device
from ..config.stepping import Stepping
from ..nets.blueprint import Blueprint
from ..nets.build import build
from ..nets.precision import has_bfloat16
from ..storage import checkpoint
from ..storage.claim import claimed
from ..storage.files import check_output, new_files
from .model import Model

FORMAT, VERSION = "sdecast-model", 2
DESCRIPTION, WEIGHTS = "model.json", "weights.safetensors"
PACKAGED = Path(__file__).parents[1] / "models"


def check_model_output(folder: Path, overwrite: bool) -> None:
    check_output(folder, overwrite, (DESCRIPTION, checkpoint.NAME))


def save(model: Model, folder: str | PathLike[str], overwrite: bool = False) -> None:
    """Write the model's two files into `folder`, which must be new or empty, or hold a model if `overwrite`."""
    check_model_output(folder := Path(folder).expanduser(), overwrite)
    weights = safetensors.torch.save({name: x.cpu().contiguous() for name, x in model.dynamics.state_dict().items()})
    dynamics, normaliser = model.dynamics, model.dynamics.normaliser
    record = {
        "format": FORMAT,
        "version": VERSION,
        "weights_sha256": hashlib.sha256(weights).hexdigest(),
        "normalisation": {
            "mean": normaliser.mean.flatten().tolist(),
            "scale": normaliser.scale.flatten().tolist(),
            "hours": dynamics.blueprint.unit_hours,
        },
        "stepping": asdict(model.stepping),
        "precision": dynamics.precision,
        "bridged": dynamics.bridged,
        "seen": model.seen,
        "history": model.history,
        **dynamics.blueprint.to_json(),
    }
    with claimed(folder), new_files(folder) as staging:
        check_model_output(folder, overwrite)
        (staging / WEIGHTS).write_bytes(weights)
        text = json.dumps(record, indent=1, allow_nan=False, default=lambda number: number.item())
        (staging / DESCRIPTION).write_text(text + "\n", encoding="utf-8")


def load(folder: str | PathLike[str], device: str = "auto") -> Model:
    """The model that training wrote to `folder`, or the packaged model of that name, such as "sqg".

    A model folder of that name comes first. The device "auto" is CUDA if there is one, and else the CPU.
    """
    packaged = {str(path.parent.name): path.parent for path in PACKAGED.glob(f"*/{DESCRIPTION}")}
    if folder in packaged and not any((Path(folder) / name).exists() for name in (DESCRIPTION, checkpoint.NAME)):
        folder = packaged[str(folder)]
    folder, target = Path(folder).expanduser(), pick_device(device)
    if (folder / checkpoint.NAME).exists() and not (folder / DESCRIPTION).exists():
        raise FileNotFoundError(f"The run in {folder} has not finished. Go on with it by train's --resume.")
    for name in DESCRIPTION, WEIGHTS:
        if not (folder / name).is_file():
            raise FileNotFoundError(f"{folder} is not a model folder: it has no {name}. Give a training run's --out.")
    try:
        record = json.loads((folder / DESCRIPTION).read_text(encoding="utf-8"))
        if (record["format"], record["version"]) != (FORMAT, VERSION):
            raise ValueError(
                f"its format is {record['format']} version {record['version']}, "
                f"and this sdecast reads {FORMAT} version {VERSION}"
            )
        weights = (folder / WEIGHTS).read_bytes()
        if hashlib.sha256(weights).hexdigest() != record["weights_sha256"]:
            raise ValueError(f"{WEIGHTS} is damaged, or belongs to another run than {DESCRIPTION}")
        model = _build(record, safetensors.torch.load(weights))
    except (KeyError, TypeError, ValueError, RuntimeError) as error:
        reason = f"{DESCRIPTION} lacks the entry {error}" if isinstance(error, KeyError) else error
        raise ValueError(f"The model in {folder} cannot be loaded: {reason}") from error
    model.dynamics.to(target)
    if target.type == "cuda":  # or each convolution would first copy its weights into that order
        for layer in model.dynamics.modules():
            if isinstance(layer, torch.nn.Conv2d):
                layer.weight.data = layer.weight.data.contiguous(memory_format=torch.channels_last)
    if not has_bfloat16(target):
        model.dynamics.precision = "float32"
    return model


def _build(record: dict[str, Any], weights: dict[str, torch.Tensor]) -> Model:
    dynamics = build(Blueprint.from_json(record, record["normalisation"]["hours"]))
    if not record["bridged"]:
        dynamics.drop_posterior()
    dynamics.load_state_dict(weights)
    dynamics.precision = record["precision"]
    for name in "mean", "scale":
        buffer = dynamics.normaliser.get_buffer(name)
        buffer.copy_(torch.tensor(record["normalisation"][name]).view_as(buffer))
    return Model(dynamics, Stepping(**record["stepping"]), record["history"], record["seen"])
