"""The compiler names the lines that a GPU will run far off its fast paths."""

import json
import re

import pytest

from harness import EXAMPLES, mlc

MODEL = """\
dim seq = 4096  dim embed = 512  dim heads = 4  dim depth = 128  dim narrow = 1000
model slow {
  input x: [seq, embed]
  let h = x
  for i in 0..2 {
    let q = linear(h, embed, (heads, depth)) as "q.{i}"
    let mixed = attention(q, q, q, seq, depth)
    let y = linear(mixed, (heads, depth), narrow) as "up.{i}"
    let z = softmax(y, narrow)
    h = linear(z, narrow, embed) as "down.{i}"
  }
  loss size = h * h
}
train { batch = 8  steps = 1  optimizer = sgd()  lr = 1 }
"""
FLOAT32 = "runs in float32, without tensor cores; --precision "


def warnings(work, flags, command="compile", status=0):
    """By line."""
    model = work.model(MODEL)
    output = ["-o", work.new_path("trainer")] * (command != "plan")
    text = mlc(command, model, *output, *flags.split(), status=status).stderr
    found = re.findall(rf"^{model}:(\d+): warning: on a GPU, (.*)$", text, re.M)
    assert len(dict(found)) == len(found) == text.count("warning"), text
    return {int(line): advice for line, advice in found}


def test_float32(work):
    product, attention = f"this matmul {FLOAT32}tf32", f"this attention {FLOAT32}bf16"
    found = warnings(work, "--cluster a100 --precision fp32")
    assert sorted(found) == [6, 7, 8, 10]
    for line, advice in found.items():
        assert advice.startswith(attention if line == 7 else product)
    assert list(warnings(work, "--cluster a100 --precision tf32")) == [7]
    assert warnings(work, "--cluster a100") == {}


def test_rows_that_are_no_multiple_of_8(work):
    found = warnings(work, "--cluster h100 -D narrow=1001 -D seq=256 -D batch=1024")
    cure = "since 'narrow' is 1001; make that a multiple of 8"
    product = f"this matmul cannot use cuBLASLt's fast kernels, {cure}"
    assert found == {8: product, 9: f"this line moves one element at a time, {cure}", 10: product}


def test_wide_heads(work):
    assert warnings(work, "--cluster h100 -D depth=512") == {}
    (advice,) = warnings(work, "--gpus 1 -D depth=520", "plan").values()
    assert "heads are wider than 512; use more and narrower heads" in advice


def test_small_models_and_cpus_get_no_warning(work):
    assert warnings(work, "--cluster h100 --precision fp32 -D seq=16") == {}
    assert warnings(work, "--precision fp32") == {}  # a CPU could take this step
    large = "--precision fp32 -D batch=256"
    assert warnings(work, large)
    assert warnings(work, f"{large} -- --device cpu --help", "run") == {}
    (cpu := work.folder / "cpu.json").write_text(
        json.dumps(dict(base="h100", ranks_share_device=1))
    )
    assert warnings(work, f"{large} --cluster {cpu}") == {}


@pytest.mark.parametrize(
    "example",
    [
        pytest.param(path, id=path.stem, marks=[pytest.mark.long] * (path.parent != EXAMPLES))
        for path in sorted(EXAMPLES.rglob("*.dsl"))
    ],
)
def test_the_examples_get_no_warning(work, example):
    assert mlc("compile", example, "--cluster", "h100", "-o", work.folder / "out").stderr == ""
