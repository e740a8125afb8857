"""Runs that are stopped and resumed, on the model of the kept checkpoint, and their files."""

import json
import zlib
from functools import cache

import numpy as np
from safetensors.numpy import load_file

from harness import ROOT, SIMULATE_GPU, Run, run

VERSION_1 = ROOT / "tests" / "checkpoints" / "version_1"
MODEL = VERSION_1 / "model.dsl"
DATA = VERSION_1 / "tokens.bin"  # 14 examples, so the first epoch ends within step 4
FILES = ("weights.safetensors", "state.safetensors")


@cache
def compiled(work, flags="", **defines):
    precision = "" if "--precision" in flags else "--precision fp32"
    return work.compile(MODEL, f"{flags} {precision}", **defines)


def command(trainer, out, *options, device="cpu", data=DATA):
    words = [trainer.folder / "train", "--data", data, "--out", out, "--device", device, *options]
    return [str(word) for word in ([SIMULATE_GPU] if device == "cuda" else []) + words]


def train(trainer, out, *options, device="cpu", data=DATA, **how):
    result = run(*command(trainer, out, *options, device=device, data=data), **how)
    return Run(out, result.stdout, result.stderr)


def snapshot(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def refusal(trainer, out, *options, **how):
    before = snapshot(out)
    errors = train(trainer, out, *options, status=1, **how).stderr
    assert snapshot(out) == before
    return errors


def checkpoint(out, step):
    return out / "checkpoints" / f"step-{step:06}"


def saved(out):
    """The names in the run's folder of checkpoints."""
    return sorted(path.name for path in out.glob("checkpoints/*"))


def tensors(folder):
    return {name: array for file in FILES for name, array in load_file(folder / file).items()}


def outcome(out, step):
    """All that must be the same, bit for bit, however often the run was stopped."""
    lines = [line | {"seconds": 0} for line in Run(out, "", "").log]
    return lines, [(checkpoint(out, step) / file).read_bytes() for file in FILES]


def assert_same_tensors(actual, expected):
    assert actual.keys() == expected.keys()
    for name, array in expected.items():
        np.testing.assert_array_equal(actual[name], array, strict=True, err_msg=name)


def read_manifest(folder):
    """Checks every checksum, as docs/checkpoints.md describes them."""
    text = (folder / "manifest.json").read_bytes()
    manifest = json.loads(text)
    assert manifest.pop("crc32") == zlib.crc32(text.partition(b"\n")[2])
    for name, entry in manifest["files"].items():
        content = (folder / name).read_bytes()
        assert entry == {"bytes": len(content), "crc32": zlib.crc32(content)}
    return manifest


def write_manifest(folder, manifest):
    """With the checksums of the files as they now are."""
    contents = {name: (folder / name).read_bytes() for name in manifest["files"]}
    files = {name: {"bytes": len(it), "crc32": zlib.crc32(it)} for name, it in contents.items()}
    rest = json.dumps(manifest | {"files": files}, indent=2).partition("\n")[2].encode()
    (folder / "manifest.json").write_bytes(b'{ "crc32": %d,\n' % zlib.crc32(rest) + rest)
