"""How a module refers to its process group."""

import weakref
from typing import Self

import torch.distributed as dist


class GroupReference:
    """A process group that this reference does not keep alive, since its threads could then abort the process at exit.

    Copies share the reference. The default group is looked up when it is needed, so it survives pickling. No other
    group has a meaning in another process, so a pickle leaves it behind.
    """

    def __init__(self, group: dist.ProcessGroup) -> None:
        self.is_default = group is dist.group.WORLD
        self.weak: weakref.ref[dist.ProcessGroup] | None = weakref.ref(group)

    def get(self) -> dist.ProcessGroup | None:
        """The group, or None if it is gone."""
        if self.is_default:
            return dist.group.WORLD
        return None if self.weak is None else self.weak()

    def __deepcopy__(self, memo: dict[int, object]) -> Self:
        return self

    def __getstate__(self) -> dict[str, object]:
        return {"is_default": self.is_default, "weak": None}

    def __repr__(self) -> str:
        return "WORLD" if self.is_default else str(self.get() or "<gone>")
