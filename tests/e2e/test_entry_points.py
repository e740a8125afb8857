"""An entry point that no pass knows of goes through the compiler, and runs in the trainer."""

import json
import re

import numpy as np
import pytest

from harness import MLC, Trainer, assert_tensors_close, run

MODEL = """
dim width = 8
dim hidden = 8

model chain {
  input x: [width]
  param up: [width, hidden] = normal(0.5)
  param down: [hidden, width] = normal(0.5)
  let y = dot(tanh(dot(x, up, width)), down, hidden)
  loss square = y * y
}
train { batch = 4  steps = 2  optimizer = sgd()  lr = 0.1 }
"""


@pytest.mark.parametrize(("tp", "pp"), [(1, 1), (2, 2)])
def test_a_third_entry_point_shares_the_parameters_and_keeps_its_state(work, tp, pp):
    model, folder = work.model(MODEL), work.new_path("trainer")
    run(MLC.with_name("third-entry"), model, folder, tp, pp)
    (folder / "plan.json").write_text(json.dumps({"ranks": tp * pp}))
    entries = (folder / "train.c").read_text().partition("(const MlcEntry[])")[2]
    assert re.findall(r'\.name = "(\w+)"', entries) == ["training", "evaluation", "held_out"]

    trainer = Trainer(folder, work)
    data = work.tensors({"x": np.random.default_rng(0).normal(size=(4, 8)).astype("f")})
    called = trainer.train(data, "--eval-data", data, "--eval-every", 1)
    assert [line["eval_loss"] for line in called.evaluations] == [101, 102]

    def step_and_halve(*options):
        weights = trainer.train(data, *options, steps=1).weights
        return {name: tensor / 2 for name, tensor in weights.items()}

    expected = step_and_halve("--init", work.tensors(step_and_halve()))
    assert_tensors_close(called.weights, expected, 1e-6)
