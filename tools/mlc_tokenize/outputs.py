"""What all output files share."""

import argparse
import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import BinaryIO

from .problems import Problem


@contextmanager
def replacing(path: Path) -> Iterator[BinaryIO]:
    """The file appears whole, or not at all."""
    if not path.parent.is_dir() or (path.exists() and not path.is_file()):
        raise Problem(f"cannot write {path}: it must be a plain file, in a folder that exists")
    temporary = path.with_name(f".{path.name}.{os.getpid()}.tmp")
    try:
        with temporary.open("w+b") as file:
            yield file
        temporary.replace(path)
    finally:
        temporary.unlink(missing_ok=True)


def held_out(counts: list[int], options: argparse.Namespace) -> int:
    """How many of the input's items --eval-share takes, given the counts of it and --eval-input."""
    moved = max(1, round(counts[0] * options.eval_share)) if options.eval_share else 0
    if counts[0] <= moved:
        cause = " once some is held out" if counts[0] else ""
        raise Problem(f"the input leaves nothing to train on{cause}")
    if options.eval_input and not counts[1]:
        raise Problem("--eval-input has nothing to evaluate on")
    return int(moved)
