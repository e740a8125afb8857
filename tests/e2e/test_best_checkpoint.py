"""Keeping the best checkpoint, stopping early, and evaluating or exporting any checkpoint."""

import json
import shutil
import signal

import numpy as np
import peft
import pytest
from safetensors.numpy import load_file, save_file

from harness import run
from processes import started, wait_until
from published import BATCH, LENGTH, VOCAB, Tuning, load_model, random_model
from saved_runs import checkpoint, command, outcome, refusal, saved, snapshot, train

# After step n, w is n. So the held-out loss at x is (n - x)^2.
MODEL = """
dim one = 1
fn count(w, g) { return w + lr + 0 * g }
model walk {
  input x: [one]
  param w: [one] = 0
  loss distance = pow(w - x, 2)
}
train { batch = 2 steps = 20 optimizer = count() lr = 1 }
"""


@pytest.fixture(scope="module")
def walk(shared_work):
    return shared_work.compile(shared_work.model(MODEL), "--precision fp32")


@pytest.fixture(scope="module")
def data(shared_work):
    return at(shared_work, 0)


@pytest.fixture(scope="module")
def lora(shared_work):
    return Tuning.of(shared_work, random_model("llama"), "--lora 4", lr=0.2)


def at(work, x):
    return work.tensors({"x": np.full((2, 1), x, np.float32)})


def exported(path):
    return load_file(path)["w"].item()


def steps_saved(out):
    return [int(name[5:]) for name in saved(out) if name.startswith("step-")]


def export(trainer, out, *options, **how):
    """With no data, to a file beside the run."""
    path = out.with_name("export.safetensors")
    words = [trainer.folder / "train", "--out", out, "--device", "cpu", "--export", path]
    result = run(*words, *options, **how)
    return result.stderr if result.returncode else exported(path)


@pytest.mark.sanitized
def test_the_best_checkpoint_stays_and_is_exported(work, walk, data, out):
    path = work.folder / "best.safetensors"
    options = ["--eval-data", at(work, 6.5), "--eval-every", 2, "--keep-best", "--keep", 1]
    for _ in range(2):
        result = train(walk, out, *options, "--export", path, data=data)
        assert exported(path) == 6 and steps_saved(out) == [6, 20]
        assert "the best is step 6, with eval_loss 0.2500" in result.stdout
        path.unlink()
    record = json.loads((out / "checkpoints" / "best.json").read_text())
    assert (record["step"], record["eval_loss"]) == (6, 0.25)
    assert export(walk, out, "--checkpoint", "best") == 6
    assert export(walk, out, "--checkpoint", "latest") == 20
    train(walk, out, "--steps", 22, data=data)
    assert steps_saved(out) == [6, 22]


@pytest.mark.parametrize(("flags", "device"), [("", "cpu"), ("--dp 2 --zero 3", "cuda")])
def test_a_run_stops_when_it_stalls_however_often_it_was_resumed(work, data, out, flags, device):
    walk = work.compile(work.model(MODEL), f"--precision fp32 {flags}")
    path, whole = work.folder / "best.safetensors", work.new_path("run")
    options = ["--eval-data", at(work, 4), "--eval-every", 2, "--patience", 3]
    how = dict(data=data, device=device)
    result = train(walk, whole, *options, "--export", path, **how)
    assert "stopped at step 10, after 3 evaluations with no better loss" in result.stdout
    assert [line["eval_loss"] for line in result.evaluations] == [4, 0, 4, 16, 36]
    assert exported(path) == 4 and steps_saved(whole) == [4, 10]
    for stop in (["--steps", 4], ["--steps", 8], [], []):
        train(walk, out, *options, *stop, **how)
    assert outcome(out, 10) == outcome(whole, 10)
    assert len(train(walk, out, *options, "--patience", 4, **how).metrics) == 12


def test_losses_on_other_examples_do_not_compete(work, walk, data, out):
    options = ["--eval-every", 2, "--keep-best", "--keep", 1, "--eval-data"]
    train(walk, out, *options, at(work, 2), "--steps", 6, data=data)
    train(walk, out, *options, at(work, 10.5), data=data)
    assert export(walk, out, "--checkpoint", "best") == 10
    assert steps_saved(out) == [2, 10, 20]


@pytest.mark.sanitized
def test_an_earlier_step_is_exported_or_refused(work, walk, data, out):
    train(walk, out, "--save-every", 4, data=data)
    before = snapshot(out)
    assert export(walk, out, "--data", data, "--steps", 16) == 16
    assert export(walk, out, "--checkpoint", 16) == 16
    for options in (["--data", data, "--steps", 12], ["--checkpoint", 12]):
        message = export(walk, out, *options, status=1)
        assert "no checkpoint of step 12" in message and "it has 20, 16" in message
    assert "no best checkpoint" in export(walk, out, "--checkpoint", "best", status=1)
    assert "has no checkpoint" in export(walk, out.with_name("typo"), "--checkpoint", 16, status=1)
    assert snapshot(out) == before
    result = train(walk, out, "--checkpoint", 16, "--eval-data", at(work, 13), data=data)
    assert [(line["step"], line["eval_loss"]) for line in result.evaluations] == [(16, 9)]
    assert len(result.metrics) == 20


def test_a_named_checkpoint_that_is_damaged_has_no_substitute(walk, data, out):
    train(walk, out, "--save-every", 4, data=data)
    (checkpoint(out, 20) / "weights.safetensors").write_bytes(b"")
    assert "weights.safetensors" in refusal(walk, out, "--checkpoint", 20, data=data)


def test_checkpoints_are_exported_beside_a_live_run(work, walk, data, out):
    options = ["--steps", 2_000_000_000, "--save-every", 1, "--keep", 1]
    with started(command(walk, out, *options, data=data)) as process:
        wait_until(lambda: list(out.glob("checkpoints/step-??????")))
        looks = [["--checkpoint", "latest"], ["--steps", 0, "--eval-data", data]] * 3
        steps = [export(walk, out, *look) for look in looks]
        process.send_signal(signal.SIGTERM)
        assert process.communicate(timeout=120)[1] == ""
    assert steps == sorted(steps) and steps[0] >= 1
    log = [json.loads(line) for line in (out / "metrics.jsonl").read_text().splitlines()]
    assert [line["step"] for line in log] == list(range(1, steps_saved(out)[-1] + 1))


def test_a_checkpoint_that_is_being_read_is_not_removed(walk, data, out):
    train(walk, out, "--steps", 1, data=data)
    reader = ["flock", "--shared", checkpoint(out, 1)]
    run(*reader, *command(walk, out, "--steps", 3, "--keep", 1, data=data))
    assert steps_saved(out) == [1, 3]
    train(walk, out, "--steps", 4, data=data)
    assert steps_saved(out) == [4]


def test_a_best_checkpoint_that_was_removed_is_forgotten(work, walk, data, out):
    options = ["--eval-data", at(work, 2), "--eval-every", 2, "--keep-best"]
    train(walk, out, *options, "--steps", 6, data=data)
    shutil.rmtree(checkpoint(out, 2))
    assert export(walk, out, "--data", data, *options) == 6


@pytest.mark.filterwarnings("ignore::UserWarning:peft")
def test_both_exports_of_an_adapter_are_the_best_and_survive_a_mistyped_out(work, lora):
    merged, adapter = work.new_path("merged"), work.new_path("adapter")
    other, start = work.tokens(BATCH, LENGTH, VOCAB, seed=1), ["--init", lora.base]
    options = ["--data", other, "--eval-data", lora.data, "--eval-every", 1, "--keep-best"]
    result = lora.start(*start, *options, "--export-adapter", adapter)
    lora.start(*start, "--checkpoint", "best", "--export", merged, out=result.folder)
    for option in (["--export", merged], ["--export-adapter", adapter]):
        assert "untrained weights would replace" in lora.refusal(*start, "--steps", 0, *option)
    losses = [line["eval_loss"] for line in result.evaluations]
    assert min(losses) < 0.99 * losses[-1]
    lora.assert_loss(load_model(merged), min(losses))
    lora.assert_loss(peft.PeftModel.from_pretrained(load_model(lora.base), adapter), min(losses))


def test_end_tokens_follow_a_run_through_resume_and_fresh(work, lora, out):
    def train_to_end_with(token, *options):
        data = work.new_path("chat", ".safetensors")
        save_file(load_file(lora.data), data, {"end_tokens": f"[{token}]"})
        lora.start("--data", data, "--init", lora.base, *options, out=out)

    def end_tokens(run):
        merged = work.new_path("merged")
        lora.start("--init", lora.base, "--checkpoint", "latest", "--export", merged, out=run)
        return json.loads((merged / "generation_config.json").read_text())["eos_token_id"]

    train_to_end_with(5, "--steps", 1)
    train_to_end_with(6, "--resume")
    train_to_end_with(7, "--fresh")
    assert (end_tokens(out / "old-1"), end_tokens(out)) == ([0, 6], [0, 7])
