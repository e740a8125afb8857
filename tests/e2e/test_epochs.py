"""A run's course: its length, its schedule, and which examples each step takes."""

import math
from collections import Counter
from functools import cache

import numpy as np
import pytest

from harness import assert_close
from saved_runs import checkpoint, outcome, read_manifest, refusal, train, write_manifest
from tiny_model import only_error

# Each example is a number, and each number has a metric: its share of the batch.
NUMBERS = 16
MODEL = f"""
dim one = 1
dim numbers = {NUMBERS}
model counter {{
  input x: [one] of numbers
  param w: [numbers] = 1
  param v: [numbers] = 1
  loss l = pow(tanh(take(w, x, numbers)) * take(v, x, numbers), 2)
  {" ".join(f"metric is_{i} = x == {i}" for i in range(NUMBERS))}
}}
train {{ batch = 4 steps = 8 optimizer = sgd() lr = 0.5 lr_schedule = cosine() }}
"""


@pytest.fixture(scope="module")
def counter(shared_work):
    model = shared_work.model(MODEL)
    return cache(lambda flags="", **defines: shared_work.compile(model, flags, **defines))


def numbers(work, values):
    return work.tensors({"x": np.array(values, np.int32)[:, None]})


def drawn(lines, batch=4):
    """The examples of these steps."""
    counts = Counter()
    for line in lines:
        counts += {i: round(line["metrics"][f"is_{i}"] * batch) for i in range(NUMBERS)}
    return counts


def rates(result):
    return [line["lr"] for line in result.metrics]


@pytest.mark.sanitized
@pytest.mark.parametrize(("epochs", "steps"), [(1, 3), (5, 15), (1.5, 5), (0.01, 1)])
def test_epochs_set_the_length_and_stretch_the_schedule(work, counter, out, epochs, steps):
    result = train(counter(), out, "--epochs", epochs, data=numbers(work, range(12)))
    expected = [0.25 * (1 + math.cos(math.pi * step / steps)) for step in range(1, steps + 1)]
    assert_close(rates(result), expected, 1e-6, floor=0.5)
    assert_close([line["epoch"] for line in result.metrics], np.arange(1, steps + 1) / 3, 1e-6)
    assert f"step {steps}/{steps}  " in result.stdout and f"epoch {steps / 3:.2f}" in result.stdout
    for first in range(0, steps - 2, 3):
        assert drawn(result.metrics[first : first + 3]) == Counter(range(12))


@pytest.mark.parametrize(
    ("schedule", "factors", "device"),
    [
        ("cosine(warmup = 4, final = 1)", [1 / 6, 2 / 6, 3 / 6, 4 / 6, 5 / 6, *[1] * 7], "cuda"),
        ("trapezoid(decay = 3)", [*[1] * 9, 7 / 9, 5 / 9, 3 / 9], "cpu"),
    ],
)
def test_warm_up_and_decay_keep_their_shares(work, counter, out, schedule, factors, device):
    trainer, data = counter(lr_schedule=schedule), numbers(work, range(12))
    result = train(trainer, out, "--epochs", 4, data=data, device=device)
    assert_close(rates(result), np.array(factors) / 2, 1e-6)


def test_a_schedule_may_use_its_step_as_an_index(work, counter, out):
    trainer = counter(lr_schedule="take(iota(numbers), step // 2 + step % 2, numbers)")
    result = train(trainer, out, "--steps", 4, data=numbers(work, range(12)))
    assert rates(result) == [0.5, 0.5, 1, 1]


def test_epochs_are_part_of_the_run(work, counter, out):
    data, whole = numbers(work, range(12)), work.new_path("run")
    train(counter(), whole, "--epochs", 2, data=data)
    train(counter(), out, "--epochs", 2, "--steps", 2, data=data)
    assert "--epochs\n    was  2\n    now  absent" in refusal(counter(), out, data=data)
    assert "is step 6" in refusal(counter(), out, "--epochs", 2, "--steps", 7, data=data)
    train(counter(), out, "--epochs", 2, data=data)
    assert outcome(out, 6) == outcome(whole, 6)
    assert "--epochs\n    was  2\n    now  1" in refusal(counter(), out, "--epochs", 1, data=data)
    assert len(train(counter(), out, "--epochs", 3, "--resume", data=data).metrics) == 9


def test_evaluations_and_saves_come_by_the_epoch(work, counter, out):
    data = numbers(work, range(10))
    options = ["--epochs", 3, "--eval-data", data, "--save-every", "epoch", "--keep", 9]
    result = train(counter(), out, *options, data=data)
    assert [line["step"] for line in result.evaluations] == [3, 5, 8]
    assert sorted(out.glob("checkpoints/*")) == [checkpoint(out, step) for step in (3, 5, 8)]


@pytest.mark.parametrize(
    ("flags", "schedule", "end"),
    [
        ("", "cosine()", 8),
        ("--pp 2 --precision fp16", "trapezoid(decay = 2)", 8),
        ("", "cosine(warmup = 11)", 11),
        ("", "1 - step / 13", 12),
    ],
)
def test_steps_at_a_learning_rate_of_0_are_refused(work, counter, out, flags, schedule, end):
    trainer = counter(flags, lr_schedule=schedule) if schedule != "cosine()" else counter()
    result = train(trainer, out, "--steps", 16, data=numbers(work, range(12)), status=1)
    assert f"is 0 after step {end}; compile with -D steps=16" in only_error(result)
    assert not list(out.glob("checkpoints/*"))


def test_a_schedule_that_ends_above_0_goes_on(work, counter, out):
    trainer = counter(lr_schedule="cosine(warmup = 4, final = 1)")
    assert rates(train(trainer, out, "--steps", 16, data=numbers(work, range(12))))[8:] == [0.5] * 8


@pytest.mark.parametrize("saved_by", ["this version", "0.1.0"])
@pytest.mark.parametrize(("before", "after"), [(4, 2), (2, 4)])
def test_a_new_batch_takes_each_example_once(work, counter, out, before, after, saved_by):
    data, stop = numbers(work, range(12)), 8 // before
    trainers = {4: counter(), 2: counter(batch=2)}
    train(trainers[before], out, "--steps", stop, data=data)
    if saved_by == "0.1.0":
        manifest = read_manifest(checkpoint(out, stop))
        del manifest["examples"]
        write_manifest(checkpoint(out, stop), manifest)
    lines = train(trainers[after], out, "--resume", "--steps", stop + 4 // after, data=data).metrics
    assert drawn(lines[:stop], before) + drawn(lines[stop:], after) == Counter(range(12))
    assert lines[-1]["epoch"] == 1


def test_epochs_end_on_time_after_a_new_batch(work, counter, out):
    data = numbers(work, range(12))
    train(counter(), out, "--epochs", 1, "--steps", 1, data=data)
    train(counter(batch=2), out, "--epochs", 1, "--resume", "--steps", 2, data=data)
    lines = train(counter(batch=2), out, "--epochs", 1, data=data).metrics
    assert drawn(lines[:1]) + drawn(lines[1:], 2) == Counter(range(12))
    assert_close([line["lr"] for line in lines[:2]], [0.375, 0.25], 1e-6)


@pytest.mark.sanitized
def test_a_mix_has_its_shares_in_every_step_and_repeats_a_file_only_when_it_ends(
    work, counter, out
):
    small, large = numbers(work, range(4)), numbers(work, range(4, 16))
    lines = train(counter(), out, "--data", large, "--mix", "3,1", data=small).metrics
    assert [sum(drawn([line])[i] for i in range(4)) for line in lines] == [3] * 8
    assert all(drawn(lines[:4])[i] == 3 for i in range(4))
    assert [count for i, count in drawn(lines).items() if i >= 4] == [1] * 8


def test_no_layout_and_no_stop_changes_a_mix(work, counter, out):
    first, *others = (numbers(work, part) for part in (range(3), range(3, 8), range(8, 16)))
    mix = ["--data", *others, "--mix"]
    expected = train(counter(), work.new_path("run"), *mix, "0.5,0.2,0.3", data=first).metrics
    split = counter("--dp 3 --microbatch 1")
    train(split, out, *mix, "5,2,3", "--steps", 3, data=first, device="cuda")
    assert "--mix share of file 1" in refusal(counter(), out, *mix, "1,1,1", data=first)
    lines = train(counter(), out, *mix, "5,2,3", data=first).metrics
    assert [drawn([line]) for line in lines] == [drawn([line]) for line in expected]
    assert "each of the 3 files" in refusal(counter(), out, *mix, "1,1", data=first)


def test_a_tensor_that_the_model_does_not_read_is_refused(work, counter, out):
    x = np.arange(4, dtype=np.int32)[:, None]
    plain, more = numbers(work, range(4)), work.tensors({"x": x, "segments": x})
    for data, options in ((more, []), (plain, ["--eval-data", more])):
        message = only_error(train(counter(), out, *options, data=data, status=1))
        assert "has a tensor 'segments'" in message and "--data-ignore 'segments'" in message
    assert "applies to none" in refusal(counter(), out, "--data-format", "u16", data=plain)
    result = train(counter(), out, "--data-ignore", "seg*", "--steps", 1, data=more)
    assert drawn(result.metrics) == Counter(range(4))
