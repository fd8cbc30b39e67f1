"""Where early gradients wait for their backward, and the rule that bounds their memory.

A step may have any number of terms, and a loss that is only logged never gets a backward. So all the gradients on a
device's shelf together take at most twice the memory of the largest, and a term that finds no room writes none.
"""

import weakref
from dataclasses import dataclass

import torch

from ..core.hints import Hint
from ..problem.jobs import Early

# A term is known by its place: how many came before it since the last backward. All from this one on count as one.
_LAST_PLACE = 64


@dataclass(slots=True, weakref_slot=True, eq=False)
class Ticket:
    """One forward call's claim. Its graph holds it, so the gradients are freed with the graph at the latest."""

    shelf: "Shelf"
    place: int
    # The shelf's count of backward calls at the time.
    issued: int
    # The bytes of its gradients together, and of the largest.
    size: tuple[int, int]
    # None if the term is to write no early gradient.
    hint: Hint | None = None
    early: Early | None = None
    dropped: bool = False


class Shelf:
    """Threads may share it without a lock: a race can cost a recomputation, and never a wrong gradient."""

    def __init__(self) -> None:
        self._held: dict[weakref.ref[Ticket], None] = {}
        self._place = self._backwards = 0
        # The places whose last early gradient has not been asked for. They write no more until a backward comes.
        self._unclaimed: set[int] = set()
        # A gradient that has waited through this many backward calls of others is taken to be abandoned.
        self._patience = 1

    def reserve(self, hint: Hint, size: tuple[int, int]) -> Ticket:
        place = self._place
        self._place = place + (place < _LAST_PLACE)
        ticket = Ticket(self, place, self._backwards, size)
        if place not in self._unclaimed:
            ticket.hint = self._admit(hint, size) if self._held else hint
            if ticket.hint is not None:
                self._unclaimed.add(place)
                self._held[weakref.ref(ticket)] = None
        return ticket

    def _admit(self, hint: Hint, size: tuple[int, int]) -> Hint | None:
        """The hint for gradients of this size, or None if there is no room for them even without abandoned ones."""
        held = [ticket for reference in list(self._held) if (ticket := reference()) is not None]
        while held and not _fit([size, *(ticket.size for ticket in held)]):
            if self._backwards - held[0].issued < self._patience:
                return None
            oldest = held.pop(0)
            oldest.early, oldest.dropped = None, True
        self._held = dict.fromkeys(map(weakref.ref, held))
        # Two terms of one module or function may have different coefficients.
        return hint.spare() if any(ticket.hint is hint for ticket in held) else hint

    def claim(self, ticket: Ticket) -> Early | None:
        """Hand over a term's early gradients for good. If anything still held them, autograd would copy them."""
        early, ticket.early = ticket.early, None
        self._held.pop(weakref.ref(ticket), None)
        self._unclaimed.discard(ticket.place)
        if ticket.dropped:
            # It was not abandoned after all, as in a pipeline with many batches in flight.
            self._patience, ticket.dropped = 2 * (self._backwards - ticket.issued), False
        self._place = 0
        self._backwards += 1
        return early


def _fit(sizes: list[tuple[int, int]]) -> bool:
    return sum(total for total, _ in sizes) <= 2 * max(largest for _, largest in sizes)


_shelves: dict[torch.device, Shelf] = {}


def shelf_on(device: torch.device) -> Shelf:
    return _shelves.get(device) or _shelves.setdefault(device, Shelf())


def forget() -> None:
    """Plans that are made from now on start with empty shelves."""
    _shelves.clear()
