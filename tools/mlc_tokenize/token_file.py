"""Writes documents one after the other, as a token file with llm.c's header."""

import argparse
import shutil
import struct
from typing import Any, BinaryIO

import numpy as np

from .encoder import Encoder
from .outputs import held_out
from .problems import Problem
from .samples import Samples

HEADER_BYTES = 1024  # magic, version and token count as int32, then zeros


def write_tokens(
    options: argparse.Namespace, encoder: Encoder, samples: Samples, files: list[BinaryIO]
) -> dict[str, Any]:
    narrow = max(encoder.vocabulary.values()) < 1 << 16
    width, magic, version = (2, 20240520, 1) if narrow else (4, 20240801, 7)
    counts = []
    for file, paths in zip(files, [options.inputs, options.eval_input], strict=False):
        file.write(bytes(HEADER_BYTES))
        count = 0
        for tokens, _ in encoder.documents(text for _, text in samples.read(paths)):
            count += len(tokens)
            if count >= 1 << 31:
                raise Problem("a file holds under 2^31 tokens; make several, and give --data all")
            file.write(np.array(tokens, f"<u{width}").tobytes())
        counts.append(count)
    if moved := held_out(counts, options):
        counts = [counts[0] - moved, moved]
        end = files[0].seek(HEADER_BYTES + counts[0] * width)
        shutil.copyfileobj(files[0], files[1])
        files[0].truncate(end)
    for file, count in zip(files, counts, strict=True):
        file.seek(0)
        file.write(struct.pack("<3i", magic, version, count))
    return {name: {"tokens": count} for name, count in zip(["train", "eval"], counts, strict=False)}
