"""What the trainer works out when it writes a file: `export` statements, and frozen weights."""

import pytest
from safetensors.numpy import load_file

from harness import assert_close, assert_tensors_close, run
from tiny_model import BATCH, MODEL, SEQ, SPLIT, VOCAB, random_weights

# Between them, they use every operation that an export may.
FORMULAS = [
    "exp(a) - log(abs(b)) * sqrt(abs(a)) / rsqrt(abs(b))",
    "tanh(a) + sigmoid(b) + erf(a) + sin(b) + cos(-a) + pow(abs(a), b)",
    "floor(3 * a) // 2 + ceil(3 * b) % 3 + sign(a) + maximum(a, b) - 2 * minimum(a, b)",
    "select(a < b && a >= 0 || !(floor(a) == floor(b)), a, b) + (floor(a) != 0)",
    "a / sum(abs(a), n) + max(b, m) + min(a * b, (m, n)) + mean(stop_gradient(b), m)",
    "a[m = 2] + b[n = 1] * iota(m) + iota(n)",
    "dot(dot(a, rename(b, m, twin(m)), n), rename(a, m, twin(m)), twin(m))",
    "softmax(a, m)",
    "2",
]


@pytest.mark.sanitized
def test_an_export_has_the_value_that_a_step_computes(work):
    text = "dim m = 3 dim n = 4099\nmodel formulas {\n"
    text += "param a: [m, n] = normal(1) param b: [n, m] = normal(1)\n"
    for i, formula in enumerate(FORMULAS):
        text += f"param exported{i}: [m, n] = 0 export exported{i} = {formula}\n"
        text += f"param stepped{i}: [m, n] = 0 loss l = sum(stepped{i} * ({formula}), (m, n))\n"
    text += """}
    fn gradient(w, g) { return g }
    train { batch = 1 steps = 1 optimizer = gradient() lr = 1 trainable = "stepped*" }
    """
    trainer = work.compile(work.model(text), "--precision fp32")
    weights = trainer.train(work.tensors({})).weights
    assert not {"a", "b"} & weights.keys()
    for i, formula in enumerate(FORMULAS):
        assert_close(weights[f"exported{i}"], weights[f"stepped{i}"], 1e-5, formula)


AVERAGED = """
fn averaged(w, g) {
  let next = adamw(w, g)
  state average: [dims(w)]
  average = select(step == 1, next, 0.75 * average + 0.25 * next)
  export w = average
  return next
}
"""


@pytest.mark.parametrize(("flags", "device"), [(SPLIT, "cuda"), ("--dp 2 --zero 3", "cpu")])
def test_an_optimizer_exports_averaged_weights(work, flags, device):
    source = work.model(MODEL + AVERAGED)
    trainer = work.compile(source, f"--precision fp32 {flags}", optimizer="averaged()")
    start, data = random_weights(), work.tokens(BATCH, SEQ, VOCAB)
    options = ["--init", work.tensors(start), "--save-every", 1, "--keep", 4]
    assert_tensors_close(trainer.train(data, *options, steps=0, device=device).weights, start, 0)

    trained = trainer.train(data, *options, device=device)
    steps = [load_file(path) for path in sorted(trained.folder.glob("*/*/weights.safetensors"))]
    expected = steps[0]
    for weights in steps[1:]:
        expected = {name: 0.75 * expected[name] + 0.25 * weights[name] for name in start}
    assert len(steps) == 4
    assert_tensors_close(trained.weights, expected, 1e-6)


@pytest.mark.sanitized
def test_a_checkpoints_frozen_weights_come_back_whole_from_the_init_that_it_names(work):
    trainer, start = work.compile(work.model(MODEL), trainable='"gain"'), random_weights()
    init = work.tensors(start)
    trained = trainer.train(work.tokens(BATCH, SEQ, VOCAB), "--init", init)

    def exported():
        path = work.new_path("again", ".safetensors")
        options = ["--device", "cpu", "--out", trained.folder, "--steps", 0, "--export", path]
        run(trainer.folder / "train", *options)
        return load_file(path)

    expected = start | {"gain": trained.weights["gain"]}
    assert_tensors_close(exported(), expected, 0)
    work.tensors({name: -array for name, array in start.items()}).replace(init)
    assert_tensors_close(exported(), expected, 2**-8)
    init.unlink()
    assert_tensors_close(exported(), expected, 2**-8)
