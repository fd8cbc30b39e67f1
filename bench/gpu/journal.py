"""What has been done so far, one line for each item as it ends. A run that is cut resumes from here."""

import json
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import NamedTuple


class Row(NamedTuple):
    step: str
    # A check, a test, a case or a candidate. "" stands for the step as a whole.
    item: str
    # For an item: "pending", "started", "passed", "failed", "skipped", or "rejected" for a candidate that spills.
    outcome: str
    detail: str = ""
    figures: Mapping[str, Sequence[float]] = {}


class Journal(NamedTuple):
    """A file of JSON lines that any number of processes append to. An item's last line counts."""

    path: Path

    @classmethod
    def at(cls, out: Path, kind: str) -> "Journal":
        return cls(out / f"{kind}-journal.jsonl")

    def add(self, *rows: Row) -> None:
        # Unbuffered, it is a single write, which no other process's can split.
        with self.path.open("ab", buffering=0) as file:
            file.write("".join(json.dumps(row) + "\n" for row in rows).encode())

    def _rows(self, step: str) -> dict[str, Row]:
        # What follows the last line break is a row that is still being written.
        lines = self.path.read_text().split("\n")[:-1] if self.path.exists() else []
        rows = (Row(*json.loads(line)) for line in lines if line.startswith(f'["{step}",'))
        return {row.item: row for row in rows}

    def status(self, step: str) -> Row:
        return self._rows(step).get("", Row(step, "", "pending"))

    def items(self, step: str) -> dict[str, Row]:
        return {item: row for item, row in self._rows(step).items() if item}

    def counts(self, step: str) -> Counter[str]:
        return Counter(row.outcome for row in self.items(step).values())

    def plan(self, step: str, items: Iterable[str]) -> None:
        """Enter the items that a step has, so that a report can say how many of them are done."""
        known = self.items(step)
        self.add(*(Row(step, item, "pending") for item in items if item not in known))

    def left(self, step: str, items: Sequence[str]) -> list[str]:
        """The items with no outcome yet. One that started and never ended may hang or crash again, so it goes last."""
        outcomes = {item: row.outcome for item, row in self.items(step).items()}
        return [item for wanted in ("pending", "started") for item in items if outcomes.get(item, "pending") == wanted]

    def retry_failed(self, step: str) -> None:
        self.add(*(Row(step, item, "pending") for item, row in self.items(step).items() if row.outcome == "failed"))
