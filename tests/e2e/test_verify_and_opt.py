"""`mlc verify` and `mlc opt`, on the dumps of one small model that is split three ways."""

import itertools
import re

import pytest

from harness import EXAMPLES, define_flags, mlc

pytestmark = pytest.mark.sanitized

SIZES = {"layers": 2, "vocab": 11, "context": 5, "embed": 6, "heads": 3, "batch": 5, "p_drop": 0.1}
LAYOUT = "--dp 2 --tp 2 --pp 2 --microbatch 2 --recompute full --shard tp=heads,hidden,vocab,seq"
MODEL = [EXAMPLES / "gpt2.dsl", *define_flags(SIZES), *LAYOUT.split()]


@pytest.fixture(scope="module")
def dumps(shared_work):
    trainer = shared_work.compile("gpt2", f"{LAYOUT} --dump-ir", **SIZES)
    return sorted((trainer.folder / "ir").iterdir())


def pass_of(dump):
    return dump.stem.split("-")[1]


def dump_after(dumps, name):
    return next(dump for dump in dumps if pass_of(dump) == name)


def write_ir(work, text):
    path = work.new_path("edited", ".ir")
    path.write_text(text)
    return path


def test_verify_prints_a_line_for_each_pass(dumps):
    output = mlc("verify", *MODEL).stdout
    assert re.findall(r"^(\w+) +ok", output, re.MULTILINE) == [pass_of(dump) for dump in dumps]
    assert "finite differences agree" in output


def test_opt_takes_each_dump_to_the_next(dumps):
    for before, after in itertools.pairwise(dumps):
        assert mlc("opt", before, "--pass", pass_of(after)).stdout == after.read_text(), after.name


def test_opt_runs_several_passes_or_none(dumps):
    last = dumps[-1].read_text()
    assert mlc("opt", dumps[0], "--pass", *map(pass_of, dumps[1:])).stdout == last
    assert mlc("opt", dumps[-1]).stdout == last


def test_fuse_runs_those_of_its_steps_that_are_left(dumps):
    fused = dump_after(dumps, "fuse")
    assert fused.name == "13-fuse.ir"
    for start in ("compress", "dim_order"):
        assert mlc("opt", dump_after(dumps, start), "--pass", "fuse").stdout == fused.read_text()


def test_opt_refuses_a_pass_out_of_turn(dumps):
    result = mlc("opt", "--pass", "fuse", dumps[0], status=1)
    assert "elaborated" in result.stderr and not result.stdout


@pytest.mark.parametrize(
    ("content", "message"),
    [(b"", "empty"), (b"mod\0ule", "not text"), (b"\n model", ":2:2: error")],
)
def test_opt_refuses_what_is_no_dump(work, content, message):
    path = work.new_path("bad", ".ir")
    path.write_bytes(content)
    assert message in mlc("opt", path, status=1).stderr


def test_verify_accepts_a_dump_of_the_same_model_only(dumps):
    assert "memory      ok" in mlc("verify", *MODEL, "--ir", dumps[-1]).stdout
    result = mlc("verify", *MODEL, "-D", "embed=9", "--ir", dumps[-1], status=1)
    assert "other dimensions or sizes" in result.stderr


def test_a_dump_is_verified_under_its_own_schedule(work, dumps):
    delayed = mlc(
        "opt", write_ir(work, dumps[0].read_text().replace("1f1b", "2bw")), "--pass", "autodiff"
    ).stdout
    assert "autodiff    ok" in mlc("verify", *MODEL, "--ir", write_ir(work, delayed)).stdout
    assert "memory      ok" in mlc("verify", *MODEL, "--schedule", "2bw", "--ir", dumps[-1]).stdout


@pytest.mark.parametrize("collective", ["all_reduce", "all_gather", "reduce_scatter"])
def test_a_dropped_collective_names_the_pass(work, dumps, collective):
    text = dump_after(dumps, "comm").read_text()
    text, count = re.subn(rf"= {collective} (\S+) across \S+", r"= copy \1", text, count=1)
    assert count == 1
    result = mlc("verify", *MODEL, "--ir", write_ir(work, text), status=1)
    assert "after the pass 'comm'" in result.stderr and "expected" in result.stderr


def test_a_deleted_line_names_the_pass(work, dumps):
    text = re.sub(r".* = all_reduce .*\n", "", dump_after(dumps, "comm").read_text(), count=1)
    result = mlc("verify", *MODEL, "--ir", write_ir(work, text), status=1)
    assert "is not defined" in result.stderr and "after the pass 'comm'" in result.stderr


def test_a_dropped_mask_names_the_pass_and_the_value(work, dumps):
    text = dump_after(dumps, "comm").read_text()
    text, count = re.subn(r"= lt (%\S+), 11 :", r"= lt \1, 12 :", text)
    assert count
    result = mlc("verify", *MODEL, "--ir", write_ir(work, text), status=1)
    assert "after the pass 'comm', the report 'loss next_token' in step 1" in result.stderr


def test_verify_refuses_a_large_model():
    result = mlc("verify", EXAMPLES / "gpt2.dsl", "--tp", 8, status=1)
    assert "too large" in result.stderr and "-D" in result.stderr and "vocab=50257" in result.stderr


def test_verify_fails_on_a_loss_that_is_not_finite(work):
    model = work.model("""
        model m { input x: []  param w: [] = 1  loss fit = w * log(x - 2) }
        train { batch = 2 steps = 1 optimizer = sgd() lr = 1 }
    """)
    assert "not finite" in mlc("verify", model, status=1).stderr
