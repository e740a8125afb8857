"""Joined products, biases in products, and 16-bit copies that the optimizer writes.

All three need 16 bits, where parity is loose. So `mlc verify` holds the passes to the exact value,
and trainers are held to the bits that they give when each step casts the weights anew.
"""

import numpy as np
import pytest

from harness import define_flags, mlc
from parity import LENGTH, VOCAB

# Three products of one value, of which two have the same shape and one is stored [from, to], with a
# bias that a product reads, and a weight that is used twice.
MODEL = f"""
dim vocab = {VOCAB}
dim seq = {LENGTH}
dim embed = 6
dim heads = 2
dim head = 8
dim hidden = 16
const rounds = 1

fn block(x) {{
  param turned: [embed, hidden] = normal(0.3)
  let gate = linear(x, embed, hidden, std = 0.3) as "gate"
  let up = linear(x, embed, (heads, head), bias = true, std = 0.3) as "up"
  let mixed = linear(silu(gate) * dot(x, turned, embed), hidden, embed, bias = true) as "down"
  let y = attention(up, up, up, seq, head, causal = true)
  y = linear(y, (heads, head), twin(embed), bias = true, std = 0.3) as "out"
  return x + mixed + linear(y, twin(embed), embed) as "back"
}}

model joined {{
  input tokens: [seq] of vocab
  input targets: [seq] of vocab
  param table: [vocab, embed] = normal(1)
  let x = take(table, tokens, vocab)
  for i in 0..rounds {{
    x = block(x) as shared "h"
  }}
  loss next_token = cross_entropy(dot(x, table, embed), targets, vocab) where targets >= 0
}}

train {{ batch = 4 steps = 3 optimizer = adamw() lr = 0.05 clip = 1 }}
"""
LLAMA = dict(layers=2, vocab=VOCAB, seq=6, embed=8, hidden=12, kv_heads=2, group=2, freq=2, batch=4)
LAYOUTS = [
    "",
    "--tp 2 --recompute full",
    "--tp 3",
    "--dp 2 --zero 0 --microbatch 1",
    "--dp 2 --offload optimizer,params,activations",
    "--dp 2 --tp 2 --zero 2",
    "--dp 2 --zero 3",
    "--cp 2 --pp 2 --microbatch 1 --schedule zero-bubble",
    "--pp 2 --microbatch 1 --schedule 2bw",
    "--pp 2 --microbatch 1 --schedule interleaved --precision fp16",
]


@pytest.mark.parametrize("flags", LAYOUTS)
def test_joining_preserves_the_value(work, flags):
    models = [(work.model("", "llama"), LLAMA), (work.model(MODEL), {"rounds": 2})]
    for model, defines in models:
        result = mlc("verify", model, *flags.split(), *define_flags(defines))
        assert "Every pass preserves" in result.stdout


@pytest.mark.parametrize(
    ("flags", "device"),
    [
        ("", "cpu"),
        pytest.param("", "cuda", marks=pytest.mark.long),
        ("--offload optimizer,params", "cpu"),
    ],
)
def test_carried_copies_are_what_a_cast_would_give(work, flags, device):
    trainer = work.compile(work.model(MODEL), f"{flags} --microbatch 2 --dump-ir")
    fused = trainer.ir("fuse")
    assert "= flatten" in fused.partition("derive, stage 0:")[2].partition("count, stage 0:")[0]
    assert "}, false, true, false, 0}" in (trainer.folder / "train.c").read_text()  # with a bias

    data = work.tokens(12, LENGTH, VOCAB)
    carried = trainer.train(data, device=device)
    # An evaluation overwrites the copies, and the next step casts the weights again.
    cast = trainer.train(data, "--eval-data", data, "--eval-every", 1, device=device)
    assert np.array_equal(carried.losses, cast.losses)
    assert all(
        np.array_equal(weight, cast.weights[name]) for name, weight in carried.weights.items()
    )
