"""In a checkout the kernels lie in `kernels/` at the top. A wheel has them here, in place of this file."""

from pathlib import Path
from typing import TYPE_CHECKING

__path__.append(str(Path(__file__).parents[2] / "kernels"))

if TYPE_CHECKING:
    # A type checker does not follow `__path__`.
    from kernels import adaptive, device, geometry, launch, tuning

    __all__ = ["adaptive", "device", "geometry", "launch", "tuning"]
