"""What goes wrong with a user's input, and how it is told."""

import sys
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager


class Problem(Exception):
    """Something that the user can put right. It ends the run."""


class BadRecord(Exception):
    """One record cannot be trained on. The others may be sound."""


class LongRecord(BadRecord):
    """It does not fit in an example."""


class Log:
    """Counts what is left out: whole records, and parts of records."""

    def __init__(self, skip_bad: bool, skip_long: bool) -> None:
        self.skip_bad, self.skip_long = skip_bad, skip_long or skip_bad
        self.skipped = 0
        self.notes: Counter[str] = Counter()

    @contextmanager
    def record(self, place: str) -> Iterator[None]:
        """Names the record in whatever goes wrong inside, and goes on if it may be skipped."""
        try:
            yield
        except BadRecord as cause:
            long = isinstance(cause, LongRecord)
            if not (self.skip_long if long else self.skip_bad):
                option = "--skip-long" if long else "--skip-bad"
                raise Problem(f"{place}: {cause} ({option} leaves such records out)") from None
            print(f"{place}: {cause}; left out", file=sys.stderr)
            self.skipped += 1
        except Problem as cause:
            raise Problem(f"{place}: {cause}") from None

    def print(self) -> None:
        for note, count in self.notes.items():
            print(f"mlc-tokenize: note: {note} ({counted(count, 'record')})", file=sys.stderr)
        if self.skipped:
            print(f"mlc-tokenize: left out {counted(self.skipped, 'record')}", file=sys.stderr)


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"
