"""The lossy options train as well as bf16 does."""

import os
from pathlib import Path

import pytest

from harness import ROOT

LOSSY = ["--precision fp16", "--compress activations", "--compress activations --recompute full"]


@pytest.mark.long(seconds=60)
def test_300_steps_end_within_two_percent_of_bf16(work):
    """On the project's own docs, or on the file that MLC_TEXT names."""
    text, other = work.new_path("text", ".txt"), os.environ.get("MLC_TEXT")
    sources = [Path(other)] if other else sorted(ROOT.glob("docs/**/*.md"))
    text.write_bytes(b"".join(path.read_bytes() for path in sources))
    losses = {
        flags: work.compile("gpt", flags, layers=2, embed=64, heads=4, steps=300).train(text).losses
        for flags in ["--precision bf16", *LOSSY]
    }
    final = {flags: curve[-20:].mean() for flags, curve in losses.items()}
    print(final)
    assert final["--precision bf16"] < 0.55 * losses["--precision bf16"][0]
    for flags in LOSSY:
        assert abs(final[flags] / final["--precision bf16"] - 1) <= 0.02, final
