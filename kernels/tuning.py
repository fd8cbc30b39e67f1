"""The tile size, warps and grid that each formula is launched with.

configs.json holds the defaults, which were chosen from machine code. tuned.json holds what `python -m bench gpu`
measured to be faster, under the name of the GPU that it ran on. Any other kind of GPU keeps the defaults.
"""

import contextlib
import json
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import NamedTuple

import torch


class Config(NamedTuple):
    lanes: int  # of a tile
    warps: int
    programs: int  # the grid, where the problem is large enough to fill it


# By formula, then by the inputs' bytes per element.
Table = dict[str, dict[str, Config]]


def _table(stored: Mapping[str, Mapping[str, Mapping[str, int]]]) -> Table:
    return {formula: {size: Config(**config) for size, config in sizes.items()} for formula, sizes in stored.items()}


def read_tuned(path: Path) -> dict[str, Table]:
    """The measured tables in a file, by the GPU's name."""
    return {gpu: _table(entry["configs"]) for gpu, entry in json.loads(path.read_text(encoding="utf-8")).items()}


CONFIG_FILE = Path(__file__).with_name("configs.json")
TUNED_FILE = Path(__file__).with_name("tuned.json")
CONFIGS = _table(json.loads(CONFIG_FILE.read_text(encoding="utf-8"))["configs"])
TUNED = read_tuned(TUNED_FILE)
_trials: list[Table] = []


@contextlib.contextmanager
def trying(table: Table) -> Iterator[None]:
    """Use `table` as the measured table of every device, in all threads. An empty one gives the defaults.

    A call's configuration is read once, when its route is planned, so call `dispatch.forget()` on the way in and out.
    """
    _trials.append(table)
    try:
        yield
    finally:
        _trials.pop()


def tuned_for(device: torch.device) -> Table:
    """The entries that replace the defaults on this device."""
    if _trials:
        return _trials[-1]
    return TUNED.get(torch.cuda.get_device_name(device), {}) if device.type == "cuda" else {}


def default_for(formula: str, itemsize: int) -> Config:
    return CONFIGS.get(formula, CONFIGS["default"])[str(itemsize)]


def config_for(formula: str, itemsize: int, device: torch.device) -> Config:
    return tuned_for(device).get(formula, {}).get(str(itemsize)) or default_for(formula, itemsize)
