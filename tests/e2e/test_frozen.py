"""What `trainable` leaves out is stored once, and in 16 bits if a product reads it."""

import numpy as np
import pytest

from harness import assert_close, assert_tensors_close
from parity import language_model


def rounded_to_bf16(array):
    bits = array.view(np.uint32)
    return ((bits + 0x7FFF + (bits >> 16 & 1)) & 0xFFFF0000).view(np.float32)


@pytest.mark.parametrize(
    "model, flags, trained",
    [("gpt2", "--tp 2", "*h.0.ln_1*"), ("llama", "", "*layers.0.input_layernorm*")],
)
def test_a_frozen_parameter_takes_two_bytes(work, model, flags, trained):
    plan = work.compile(model, flags, layers=2, trainable=f'"{trained}"').plan
    memory, share = plan["memory"], plan["parameters"] / plan["ranks"]
    assert 2 * share <= memory["parameters"] <= 2.1 * share  # a few small ones are not split
    assert memory["gradients"] + memory["optimizer"] <= 0.01 * share


def test_frozen_weights_are_held_in_16_bits_and_exported_as_they_came(work):
    experiment = language_model(work, "tiny", trainable='"*up*"', clip=0)
    flags = "--tp 2 --precision bf16"
    frozen = [name for name in experiment.start if "up" not in name]

    made = experiment.trainer(flags).train(experiment.data, steps=0).weights
    wide = experiment.trainer(experiment.one_rank).train(experiment.data, steps=0).weights
    for name, weight in wide.items():
        is_rounded = name in frozen and weight.ndim > 1
        assert np.array_equal(made[name], rounded_to_bf16(weight) if is_rounded else weight), name

    exported, expected = experiment.train(flags).weights, experiment.reference.gradients
    for name in frozen:
        assert np.array_equal(exported.pop(name), experiment.start[name])
    assert_tensors_close(exported, {name: expected[name] for name in exported}, 2**-4)


def test_a_frozen_frequency_is_not_rounded(work):
    model = """
    dim far = 4096  dim embed = 8
    model m {
      input x: [embed]
      param frequency: [embed] = 0.7 * pow(10000, -iota(embed) / embed)
      param w: [embed] = 1
      metric last = cos(iota(far) * frequency)[far = 4000, embed = 0]
      loss l = w * x * cos(iota(far) * frequency)
    }
    train { batch = 1 steps = 1 optimizer = sgd() lr = 1 trainable = "w" }
    """
    run = work.compile(work.model(model)).train(work.tensors({"x": np.ones((1, 8), "f")}))
    assert_close(run.metrics[0]["metrics"]["last"], np.cos(2800), 1e-3)
