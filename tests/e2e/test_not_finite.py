"""No operation turns NaN into a number, and infinities give what they give in PyTorch."""

import re

import numpy as np
import pytest

from harness import assert_close

TRAIN = "train { batch = 1 steps = 1 optimizer = sgd() lr = 1 }"

# `bad` has one NaN.
SPOILED = {
    "relu": "relu(bad)",
    "sign": "sign(bad)",
    "abs": "abs(bad)",
    "maximum": "maximum(0, bad)",
    "minimum": "minimum(bad, 0)",
    "max": "max(bad, n)",
    "min": "min(bad, n)",
    "top_k": "take(bad, top_k(bad, n, one), n)",
    "logsumexp": "logsumexp(bad, n)",
    "softmax": "softmax(bad, n)[n = 5]",
    "cross_entropy": "cross_entropy(bad, 5, n)",
    "log_sigmoid": "log_sigmoid(bad)",
    "silu": "silu(bad)",
    "gelu": "gelu(bad)",
    "gelu_tanh": "gelu_tanh(bad)",
    "attention": "attention(x * iota(d), bad * iota(d), x * iota(d), n, d, softcap = 2)",
}
# Each metric is 1 if all is well, since one that is not finite could not be told from another.
METRICS = "\n".join(
    f"let {name}_y = {y}\nmetric {name} = sum({name}_y != {name}_y, dims({name}_y)) > 0"
    for name, y in SPOILED.items()
)
MODEL = f"""
dim n = 6  dim d = 4  dim one = 1
model spoiled {{
  input x: [n]
  param w: [n] = 1
  let y = x * w
  let bad = select(iota(n) == 1, sqrt(-1 - y * y), y)
  {METRICS}
  metric all_low = logsumexp(log(0 * y), n) < -3e38
  metric one_high = logsumexp(y - log(abs(iota(n) - 1)), n) > 3e38
  loss l = y
}}
{TRAIN}
"""


@pytest.mark.parametrize("device", ["cpu", "cuda"])
def test_nan_passes_through_every_function(work, device):
    data = work.tensors({"x": np.array([[3, 1, -2, 0.5, -4, 2]], "f")})
    metrics = work.compile(work.model(MODEL)).train(data, device=device).metrics[0]["metrics"]
    assert metrics == dict.fromkeys([*SPOILED, "all_low", "one_high"], 1)


def test_an_extreme_keeps_the_nan_of_one_gpu(work):
    model = """
    dim rows = 4  dim n = 64
    model m {
      input x: [rows, n]
      param w: [n] = 1
      let largest = max(x * w, n)
      let least = min(x * w, n)
      for i in 0..3 { metric lost = largest[rows = i] != largest[rows = i] }
      metric lost_below = least[rows = 0] != least[rows = 0]
      metric largest = largest[rows = 3]
      metric least = least[rows = 3]
      loss l = w
    }
    """
    x = -np.arange(4 * 64, dtype="f").reshape(1, 4, 64)
    x[0, 0, 0], x[0, 1, 63], x[0, 2, 5] = np.nan, np.nan, -np.nan
    trainer = work.compile(work.model(model + TRAIN), "--tp 2 --shard tp=n --dump-ir")
    assert "partial max(n)@tp" in trainer.ir("shard")
    metrics = trainer.train(work.tensors({"x": x}), device="cuda").metrics[0]["metrics"]
    assert metrics == {"lost": 3, "lost_below": 1, "largest": -192, "least": -255}


def test_a_nan_behind_a_relu_stops_the_run(work):
    model = "model m { input x: [n]  param w: [n] = sqrt(normal(1))  loss l = relu(w * x) }"
    trainer = work.compile(work.model(f"dim n = 8 {model} {TRAIN}"))
    run = trainer.train(work.tensors({"x": np.ones((1, 8), "f")}), status=1)
    assert re.search(r"loss.*nan", run.stderr, re.IGNORECASE), run.stderr
    assert not run.export.exists()


def test_a_masked_nan_behind_abs_has_a_gradient_of_zero(work):
    model = """
    dim rows = 2  dim n = 3
    model m {
      input wanted: [rows, n]
      param w: [rows, n] = 0
      loss distance = sum(abs(w - wanted), n) where iota(rows) == 0
    }
    """
    data = work.tensors({"wanted": np.array([[[1, 0, -1], [np.nan] * 3]], "f")})
    run = work.compile(work.model(model + TRAIN)).train(data)
    assert_close(run.losses, [2], 1e-6)
    assert_close(run.weights["w"], [[1, 0, -1], [0, 0, 0]], 1e-6)
