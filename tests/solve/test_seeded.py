"""A seed gives the numbers that it gave in version 0.1."""

import json
from pathlib import Path

import pytest
import torch

from tests.solve.seeded import OTHERS, SOLVES
from tests.support import assert_close

STORED = json.loads((Path(__file__).parent / "data/seeded.json").read_text())

# A kernel takes a second to compile, so the fused tiers meet each way of drawing noise, and not each pair.
FUSED = [
    ("trajectory", "default ito diagonal"),
    ("trajectory", "resumed"),
    ("trajectory", "euler ito general"),
    ("trajectory", "milstein stratonovich scalar"),
    ("trajectory", "shark ito additive"),
    ("trajectory", "falling times"),
    ("trajectory", "a later first member"),
    ("trajectory", "a seed for each member"),
    ("trajectory", "a given path"),
    ("step", "a field"),
    ("step", "float32"),
    ("step", "reversible_heun stratonovich general"),
]


def assert_as_stored(name, found):
    assert_close(found, torch.tensor(STORED[name], dtype=found.dtype))


@pytest.mark.parametrize("name", SOLVES)
def test_seeded_solves_keep_their_numbers(name):
    assert_as_stored(name, SOLVES[name](backend="torch"))


@pytest.mark.parametrize(("tier", "name"), FUSED)
def test_fused_seeded_solves_keep_their_numbers(tier, name):
    assert_as_stored(name, SOLVES[name](tier=tier))


@pytest.mark.parametrize("name", OTHERS)
def test_seeded_paths_keep_their_numbers(name):
    assert_as_stored(name, OTHERS[name]())
