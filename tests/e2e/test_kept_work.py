"""No command destroys weights, checkpoints or logs that it was not asked to replace."""

import json
import os
import pty
import shutil
import subprocess

import numpy as np
import pytest
from safetensors.numpy import load_file

from harness import ENVIRONMENT, Run
from processes import started, wait_until
from saved_runs import (
    DATA,
    MODEL,
    checkpoint,
    command,
    compiled,
    refusal,
    saved,
    snapshot,
    tensors,
    train,
)
from tiny_model import only_error

# From step 5 on, the gradient is finite and what the optimizer makes of it is not.
BROKEN = """
fn spoilt(x) { return x * select(step < 5, 1, %s) }
fn in_weights(w, g) { return spoilt(w - lr * g) }
fn in_state(w, g) {
  state m: [dims(w)]
  m = spoilt(1 + 0 * g)
  return w - lr * g
}
"""
NAN, INFINITY = "sqrt(4 - step)", "exp(100 * step)"


@pytest.fixture(scope="module")
def alone(shared_work):
    return compiled(shared_work)


def broken(work, number, optimizer, flags=""):
    model = work.model(MODEL.read_text() + BROKEN % number)
    return work.compile(model, flags, optimizer=f"{optimizer}()")


@pytest.mark.parametrize(
    ("number", "optimizer", "flags", "device"),
    [
        (NAN, "in_weights", "--precision fp32", "cpu"),
        (INFINITY, "in_state", "--tp 2 --pp 2 --precision fp32", "cuda"),
    ],
)
def test_nothing_that_is_not_finite_is_saved(work, out, number, optimizer, flags, device):
    trainer, export = broken(work, number, optimizer, flags), work.folder / "w.safetensors"
    for stop in (["--save-every", 1], ["--steps", 5]):
        options = ["--keep", 1, "--export", export, *stop]
        message = only_error(train(trainer, out, *options, device=device, status=1))
        assert "cannot save step 5" in message and "not finite" in message
        assert saved(out) == ["step-000004"] and not export.exists()
    assert all(np.isfinite(array).all() for array in tensors(checkpoint(out, 4)).values())


def weights(out, step):
    return checkpoint(out, step) / "weights.safetensors"


def test_a_run_remembers_its_keep(alone, out):
    train(alone, out, "--save-every", 1, "--keep", 100, "--steps", 10)
    train(alone, out, "--steps", 11)
    assert len(saved(out)) == 11
    train(alone, out, "--steps", 12, "--keep", 3)
    train(alone, out, "--steps", 13)
    assert saved(out) == ["step-000011", "step-000012", "step-000013"]


@pytest.mark.sanitized
def test_a_command_that_takes_no_step_destroys_nothing(work, alone, out):
    """The log is ahead of the checkpoint, as after a failure."""
    train(alone, out, "--save-every", 3, "--steps", 5)
    shutil.rmtree(checkpoint(out, 5))
    before, lines = snapshot(out), Run(out, "", "").log
    for options in (["--steps", 0], ["--steps", 3], ["--checkpoint", 3]):
        train(alone, out, *options, "--keep", 1, "--export", work.folder / "w.safetensors")
        assert snapshot(out) == before
    evaluated = train(alone, out, "--steps", 0, "--eval-data", DATA)
    assert evaluated.log[:5] == lines and [line["step"] for line in evaluated.evaluations] == [3]
    assert all(path.read_bytes().startswith(content) for path, content in before.items())
    assert [line["step"] for line in train(alone, out).metrics] == [1, 2, 3, 4, 5, 6]
    retaken = (out / "metrics.retaken.jsonl").read_text().splitlines()
    assert [json.loads(line) for line in retaken[:2]] == lines[3:]


@pytest.mark.sanitized
def test_a_mistyped_out_does_not_replace_trained_weights(work, alone, out):
    export, typo = work.folder / "trained.safetensors", work.folder / "rnu"
    train(alone, out, "--export", export)
    trained = export.read_bytes()
    for more in ([], ["--resume"], ["--init", weights(out, 6)]):
        result = train(alone, typo, "--steps", 0, "--export", export, *more, status=1)
        assert f"{typo} has no checkpoint" in only_error(result)
        assert export.read_bytes() == trained
    train(alone, typo, "--steps", 0, "--export", export, "--fresh")
    assert export.read_bytes() != trained


@pytest.fixture
def start(work, alone):
    """A folder for --init, and other weights of the same size."""
    source = train(alone, work.new_path("run"), "--save-every", 3).folder
    folder = work.new_path("start")
    folder.mkdir()
    shutil.copy(weights(source, 3), folder / "model.safetensors")
    return folder, weights(source, 6)


@pytest.mark.parametrize("name", ["", "model.safetensors"])
def test_init_counts_by_what_it_holds(work, shared_work, alone, start, out, name):
    folder, other = start
    train(alone, out, "--init", folder / name, "--steps", 2)
    moved = folder.rename(work.folder / "moved")
    (moved / "examples.safetensors").write_text("no part of the model")
    split = compiled(shared_work, "--dp 3")
    assert train(split, out, "--init", moved / name, device="cuda").stderr == ""
    shutil.copy(other, moved / "model.safetensors")
    export = work.folder / "w.safetensors"
    for more in ([], ["--steps", 0], ["--steps", 7]):
        message = refusal(alone, out, "--init", moved / name, "--export", export, *more)
        assert "this run differs" in message and message.count("bytes of weights") == 2
    assert not export.exists()


def test_a_checkpoint_is_never_evaluated_in_place_of_init(work, alone, start, out):
    _, other = start
    train(alone, out, "--steps", 2)
    options = ["--init", other, "--eval-data", DATA]
    for steps in (0, 2):
        message = refusal(alone, out, *options, "--steps", steps, "--resume")
        assert "would be used in place of --init" in message
    export = work.folder / "w.safetensors"
    train(alone, out, *options, "--checkpoint", "latest", "--resume", "--export", export)
    np.testing.assert_array_equal(load_file(export)["table"], tensors(checkpoint(out, 2))["table"])


@pytest.mark.parametrize(("flags", "device"), [("", "cpu"), ("--pp 2", "cuda")])
def test_saves_come_by_the_clock(shared_work, out, flags, device):
    options = ["--save-every", 0, "--save-minutes", 1e-9, "--keep", 9, "--steps", 3]
    train(compiled(shared_work, flags), out, *options, device=device)
    assert saved(out) == ["step-000001", "step-000002", "step-000003"]


def test_a_run_saves_when_nobody_reads_its_output_any_more(alone, out):
    options = ["--steps", 2_000_000_000, "--eval-data", DATA, "--eval-every", 1, "--save-every", 0]
    with started(command(alone, out, *options)) as process:
        wait_until((out / "metrics.jsonl").exists)
        process.stdout.close()
        assert process.wait(timeout=120) == 141
    assert saved(out) == [checkpoint(out, len(Run(out, "", "").metrics)).name]


@pytest.mark.parametrize("flags", ["", "--pp 2"])
def test_a_run_saves_when_its_terminal_goes(shared_work, out, flags):
    words = command(compiled(shared_work, flags), out, "--steps", 2_000_000_000, "--save-every", 0)
    ours, theirs = pty.openpty()
    with subprocess.Popen(
        ["setsid", "--ctty", *words],
        stdin=theirs,
        stdout=theirs,
        stderr=theirs,
        env=os.environ | ENVIRONMENT,
    ) as process:
        try:
            os.close(theirs)
            shown = b""
            while b"step " not in shown:
                shown += os.read(ours, 1024)
            os.close(ours)
            assert process.wait(timeout=120) == 129
        finally:
            process.kill()
    assert saved(out) == [checkpoint(out, len(Run(out, "", "").metrics)).name]
