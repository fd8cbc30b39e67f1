"""The tile size, warps and grid that each formula is launched with."""

import json
from pathlib import Path
from typing import NamedTuple

import torch


class Config(NamedTuple):
    block: int  # elements in a tile
    warps: int
    programs: int  # the grid, where the problem is large enough to fill it


# By formula, then by the inputs' bytes per element.
CONFIG_FILE = Path(__file__).with_name("configs.json")
CONFIGS: dict[str, dict[str, Config]] = {
    formula: {size: Config(**config) for size, config in configs.items()}
    for formula, configs in json.loads(CONFIG_FILE.read_text())["configs"].items()
}


def config_for(formula: str, itemsize: int, device: torch.device) -> Config:
    return CONFIGS.get(formula, CONFIGS["default"])[str(itemsize)]
