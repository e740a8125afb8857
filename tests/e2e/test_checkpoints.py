"""Saving and resuming: the same run, under any layout, and only the run that was meant."""

import os
import shutil

import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

from harness import assert_close, assert_tensors_close, run
from parity import TOLERANCE
from saved_runs import (
    DATA,
    MODEL,
    VERSION_1,
    assert_same_tensors,
    checkpoint,
    command,
    compiled,
    outcome,
    read_manifest,
    refusal,
    saved,
    snapshot,
    tensors,
    train,
    write_manifest,
)


@pytest.fixture(scope="module")
def alone(shared_work):
    return compiled(shared_work)


@pytest.fixture(scope="module")
def whole(shared_work, alone):
    """Six steps without a stop, saved after three and six."""
    return train(alone, shared_work.new_path("whole"), "--save-every", 3)


@pytest.fixture
def half(alone, out):
    train(alone, out, "--steps", 3)
    return out


@pytest.mark.sanitized
def test_six_steps_equal_three_and_three(alone, whole, half):
    resumed = train(alone, half)
    assert f"resumed from {checkpoint(half, 3)}\n" in resumed.stdout
    assert outcome(half, 6) == outcome(whole.folder, 6)
    train(alone, half)
    assert outcome(half, 6) == outcome(whole.folder, 6)


@pytest.mark.parametrize("device", ["cpu", "cuda"])
def test_a_run_saved_on_three_ranks_resumes_on_two_by_two(shared_work, whole, out, device):
    train(compiled(shared_work, "--dp 3"), out, "--steps", 3, device=device)
    square = compiled(shared_work, "--tp 2 --pp 2 --microbatch 2")
    resumed = train(square, out, device=device)
    assert_close(resumed.losses, whole.losses, TOLERANCE)
    assert_close(resumed.grad_norms, whole.grad_norms, TOLERANCE)
    for step in (3, 6):
        assert read_manifest(checkpoint(out, step))["step"] == step
        expected = tensors(checkpoint(whole.folder, step))
        assert {"table.m", "h.up.v", "fixed"} <= expected.keys() and "fixed.m" not in expected
        assert_tensors_close(tensors(checkpoint(out, step)), expected, TOLERANCE)


def test_state_that_is_split_or_on_the_host_resumes(shared_work, whole, out):
    hosted = compiled(shared_work, "--dp 2 --zero 3 --offload optimizer,params")
    train(hosted, out, "--steps", 2, device="cuda")
    train(compiled(shared_work), out, "--steps", 4)
    train(hosted, out, device="cuda")
    expected = tensors(checkpoint(whole.folder, 6))
    assert_tensors_close(tensors(checkpoint(out, 6)), expected, TOLERANCE)


def test_2bw_keeps_its_second_version_of_the_weights(work, shared_work, alone, half):
    delayed = compiled(shared_work, "--pp 2 --microbatch 1 --schedule 2bw")
    train(delayed, out := work.new_path("run"), "--save-every", 3)
    expected = outcome(out, 6)
    shutil.rmtree(checkpoint(out, 6))
    train(delayed, out)
    assert outcome(out, 6) == expected
    assert "table@previous" in read_manifest(checkpoint(out, 6))["optional"]
    assert train(alone, out, "--steps", 7).stderr == ""
    # With no earlier version to take, the first step after another schedule is not delayed.
    plain = train(alone, shutil.copytree(half, work.new_path("run")), "--steps", 4).losses
    assert_close(train(delayed, half, "--steps", 4).losses, plain, TOLERANCE)


def test_split_ranks_resume_to_the_same_bits(work, shared_work, out):
    square = compiled(shared_work, "--tp 2 --pp 2 --microbatch 2")
    train(square, out, "--save-every", 3, device="cuda")
    expected = outcome(out, 6)
    shutil.rmtree(checkpoint(out, 6))
    assert "resumed from" in train(square, out, device="cuda").stdout
    assert outcome(out, 6) == expected


@pytest.mark.sanitized
def test_version_1_resumes(alone, out):
    shutil.copytree(VERSION_1 / "run", out)
    start = ["--init", "long-gone.safetensors"]
    export = out / "step-3.safetensors"
    train(alone, out, *start, "--steps", 0, "--export", export)
    assert_same_tensors(load_file(export), load_file(checkpoint(out, 3) / "weights.safetensors"))
    resumed = train(alone, out, *start)
    assert resumed.stderr == ""
    assert [line["step"] for line in resumed.metrics] == [1, 2, 3, 4, 5, 6]
    expected = load_file(VERSION_1 / "after_step_6.safetensors")
    assert_tensors_close(tensors(checkpoint(out, 6)), expected, TOLERANCE)


def test_a_run_of_release_0_1_0_resumes_and_loses_nothing(alone, out):
    """Its command had these options, and --keep 100, which its checkpoints do not record."""
    release = VERSION_1.with_name("release_0.1.0")
    shutil.copytree(release / "run", out)
    shutil.copy(checkpoint(VERSION_1 / "run", 3) / "weights.safetensors", out / "start.safetensors")
    before = snapshot(out)
    options = ["--init", "start.safetensors", "--eval-data", DATA, "--eval-every", 2]
    train(alone, out, *options, "--save-every", 1, "--steps", 4, cwd=out)
    resumed = train(alone, out, *options, "--save-every", 1, cwd=out)
    assert resumed.stderr == ""
    assert [line["step"] for line in resumed.metrics] == [1, 2, 3, 4, 5, 6]
    assert all(path.read_bytes().startswith(content) for path, content in before.items())
    assert saved(out) == [checkpoint(out, step).name for step in (1, 2, 3, 5, 6)]
    expected = load_file(release / "after_step_6.safetensors")
    assert_tensors_close(tensors(checkpoint(out, 6)), expected, TOLERANCE)


def test_any_precision_resumes_any_other(shared_work, alone, whole, half):
    train(compiled(shared_work, "--precision fp16"), half, "--steps", 4)
    assert read_manifest(checkpoint(half, 4))["optional"]
    train(compiled(shared_work, "--precision bf16"), half, "--steps", 5)
    assert read_manifest(checkpoint(half, 5))["optional"] == []
    assert_close(train(alone, half).losses, whole.losses, 0.02)


def test_only_optional_state_may_be_dropped(alone, whole, half):
    folder = checkpoint(half, 3)
    manifest, state = read_manifest(folder), load_file(folder / "state.safetensors")
    save_file(state | {"extra": np.ones(2, np.float32)}, folder / "state.safetensors")
    write_manifest(folder, manifest)
    assert "no use for its tensor 'extra'" in refusal(alone, half, "--resume")
    write_manifest(folder, manifest | {"optional": ["extra"]})
    train(alone, half)
    assert outcome(half, 6) == outcome(whole.folder, 6)
    del state["gain.v"]
    save_file(state, checkpoint(half, 6) / "state.safetensors")
    write_manifest(checkpoint(half, 6), manifest | {"step": 6})
    assert "it has no tensor 'gain.v'" in refusal(alone, half, "--resume")


def test_each_evaluation_is_logged_once(work, alone, out):
    options = ["--eval-data", DATA, "--eval-every", 3, "--save-every", 3]
    train(alone, whole := work.new_path("whole"), *options)
    train(alone, out, *options, "--steps", 3)
    metrics = out / "metrics.jsonl"
    metrics.write_text(metrics.read_text()[:-9])  # as a kill during the evaluation's line leaves it
    for again in ([], [], ["--steps", 0]):
        lines = train(alone, out, *options, *again).evaluations
        assert [line["step"] for line in lines] == [3, 6]
        assert outcome(out, 6) == outcome(whole, 6)


def test_save_every_and_keep(alone, out):
    train(alone, out, "--save-every", 2, "--keep", 3, "--steps", 9)
    assert saved(out) == ["step-000006", "step-000008", "step-000009"]
    train(alone, out, "--save-every", 0, "--keep", 2, "--steps", 12)
    assert saved(out) == ["step-000009", "step-000012"]
    assert "no checkpoint of step 5" in refusal(alone, out, "--steps", 5)
    for wrong in (["--keep", 0], ["--save-every", "x"], ["--resume", "--fresh"]):
        assert wrong[0] in train(alone, out, *wrong, status=2).stderr


def test_comments_spacing_names_and_places_make_no_difference(work, whole, half):
    text = MODEL.read_text().replace(" = ", "=").replace("\n", "  # a note\n\n")
    rewritten = work.model(text.replace("lr=0.05", "lr=1"))
    trainer = work.compile(rewritten, "--precision fp32", lr=" 0.05")
    assert train(trainer, half, data=shutil.copy(DATA, work.folder / "moved.bin")).stderr == ""
    assert outcome(half, 6) == outcome(whole.folder, 6)


@pytest.mark.sanitized
def test_a_changed_model_is_shown_and_needs_resume(work, half):
    edited = work.model(MODEL.read_text().replace("tanh(", "relu("))
    trainer = work.compile(edited, "--precision fp32", steps=8)
    errors = refusal(trainer, half)
    assert "  setting steps\n    was  6\n    now  8\n" in errors
    assert "  fn block\n    was  ... " in errors and "( tanh (" in errors and "( relu (" in errors
    assert errors.count("    was  ") == 2
    assert len(train(trainer, half, "--resume", "--steps", 4).metrics) == 4
    assert len(train(trainer, half).metrics) == 8


def test_other_shapes_never_resume(shared_work, half):
    errors = refusal(compiled(shared_work, hidden=4), half, "--resume")
    assert "15" in errors and "12" in errors and "dim hidden\n    was  5\n    now  4" in errors


def test_other_data_or_another_init_is_shown(work, alone, half):
    other = work.folder / "other.bin"
    other.write_bytes(b"\1\0\2\0\3\0" + DATA.read_bytes()[6:])
    assert "--data file 1\n    was  14 examples" in refusal(alone, half, data=other)
    assert "--data file 2\n    was  absent" in refusal(alone, half, "--data", DATA)
    assert "was  shuffled\n    now  --no-shuffle" in refusal(alone, half, "--no-shuffle")
    assert "--init 1\n    was  absent\n    now  a/b" in refusal(alone, half, "--init", "./a//b/")


def test_a_resumed_run_does_not_read_init(work, alone, whole, out):
    start = work.folder / os.fsdecode(b"start\xff.safetensors")
    shutil.copy(checkpoint(whole.folder, 6) / "weights.safetensors", start)
    train(alone, out, "--init", start, "--steps", 2)
    start.unlink()
    assert len(train(alone, out, "--init", start).metrics) == 6
    export = work.folder / "final.safetensors"
    run(alone.folder / "train", "--out", out, "--device", "cpu", "--steps", 0, "--export", export)
    assert_same_tensors(load_file(export), load_file(checkpoint(out, 6) / "weights.safetensors"))


def test_fresh_moves_the_old_run_aside(alone, whole, half):
    old = outcome(half, 3)
    refusal(alone, half, "--fresh", "--init", "absent.safetensors")
    train(alone, half, "--fresh", "--steps", 1)
    train(alone, half, "--fresh")
    assert outcome(half / "old-1", 3) == old
    assert saved(half / "old-2") == ["step-000001"]
    assert outcome(half, 6) == outcome(whole.folder, 6)
    assert len(list(half.glob("*tfevents*"))) == 1


def flip(offset):
    def damage(path):
        content = bytearray(path.read_bytes())
        content[offset] ^= 1
        path.write_bytes(content)

    return damage


@pytest.mark.sanitized
@pytest.mark.parametrize("file", ["manifest.json", "weights.safetensors", "state.safetensors"])
def test_a_damaged_checkpoint_is_reported_and_the_one_before_is_used(work, alone, whole, file):
    cuts = [lambda path, size=size: os.truncate(path, size) for size in (0, 100)]
    for damage in [flip(0), flip(40), flip(-1), *cuts, os.unlink]:
        out = shutil.copytree(whole.folder, work.new_path("run"))
        damage(checkpoint(out, 6) / file)
        result = train(alone, out)
        assert "step 6 is damaged" in result.stderr and file in result.stderr
        assert outcome(out, 6) == outcome(whole.folder, 6)
        assert saved(out) == ["step-000003", "step-000006", "step-000006.damaged-1"]


def test_every_rank_s_share_of_a_file_is_checked(shared_work, whole, out):
    shutil.copytree(whole.folder, out)
    flip(-1)(checkpoint(out, 6) / "state.safetensors")
    result = train(compiled(shared_work, "--dp 3"), out, "--steps", 0, device="cuda")
    assert result.stderr.count("is damaged") == 1 and "step-000003" in result.stdout


def test_a_run_never_starts_again_unasked(alone, half):
    flip(-1)(checkpoint(half, 3) / "weights.safetensors")
    assert "has no sound checkpoint" in refusal(alone, half)


def test_a_later_format_is_not_taken_for_damage(alone, whole, out):
    shutil.copytree(whole.folder, out)
    folder = checkpoint(out, 6)
    write_manifest(folder, read_manifest(folder) | {"version": 2})
    assert "format version 2" in refusal(alone, out)


BIG = """
dim rows = 4096
dim columns = 4096
dim one = 1
model big {
  input tokens: [one] of rows
  input targets: [one] of rows
  param table: [rows, columns] = 1
  loss mean = sum(take(table, tokens, rows), columns)
}
train { batch = 4 steps = 2 optimizer = sgd(momentum = 0.5) lr = 0.5 }
"""


def test_loading_saving_and_resuming_fit_where_training_does(work, out):
    """The allowance for the process itself is half of one tensor, so no whole copy fits."""
    trainer = work.compile(work.model(BIG), "--precision fp32")
    start = work.tensors({"table": np.ones((4096, 4096), np.float16)})
    train(trainer, work.new_path("run"), "--steps", 0)  # cc needs no cap
    capped = ["prlimit", f"--data={trainer.plan['memory']['peak'] + (32 << 20)}"]
    options = ["--init", start, "--keep", 1, "--eval-data", DATA]
    run(*capped, *command(trainer, out, *options, "--steps", 1))
    export = out / "weights.safetensors"
    assert "resumed" in run(*capped, *command(trainer, out, *options, "--export", export)).stdout
    assert saved(out) == ["step-000002"] and load_file(export)["table"].min() < 1
    shutil.rmtree(out)
