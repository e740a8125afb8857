"""The trainer's checks of its fast paths, on stand-ins that are told to be wrong."""

import re
import shutil

import numpy as np
import pytest

from harness import BUILD, assert_close, assert_tensors_close
from parity import LENGTH, TINY, TOLERANCE, VOCAB, Experiment
from test_cudnn import same_bits

# Only a product that another reads adds its own bias.
BIASED = TINY.replace(
    "linear(h, hidden", 'linear(linear(h, hidden, wide, bias = true) as "mid", wide'
)

# Just large enough to be timed. Two ranks deal out its positions, of which one is padding.
ATTENTION = """
dim seq = 95
dim heads = 2
dim group = 2
dim depth = 32
model attend {
  input x: [seq, heads, group, depth]
  input segments: [seq] of seq
  param w: [heads, depth] = 1
  param u: [heads, depth] = 1
  let k = mean(x, group)
  let y = attention(x * w, sin(k * u), k * u, seq, depth, causal = true, window = 40,
                    segments = segments, softcap = 5)
  loss square = y * y
}
train { batch = 1 steps = 1 optimizer = sgd() lr = 1 }
"""
DEALT = "--cp 2 --shard cp=seq --precision bf16"


@pytest.fixture(scope="module")
def experiment(shared_work):
    data = shared_work.tokens(examples=15, length=LENGTH, vocab=VOCAB)
    return Experiment(shared_work, data, f"dim wide = 8\n{BIASED}")


@pytest.fixture(scope="module")
def attention(shared_work):
    x = np.random.default_rng(0).normal(size=(1, 95, 2, 2, 32)).astype(np.float32)
    data = shared_work.tensors({"x": x, "segments": np.int32(np.arange(95)[None] // 60)})
    return Experiment(shared_work, data, ATTENTION, batch=1, steps=1)


def train_attention(attention: Experiment, *options: str, **settings: str):
    env = {f"MLC_STANDIN_{name}": value for name, value in settings.items()}
    env["MLC_CACHE_DIR"] = str(attention.work.folder / "attention-cache")
    run = attention.train(DEALT, *options, device="cuda", env=env)
    assert_close(run.losses, attention.reference.losses, 2**-8, "loss")
    assert_tensors_close(run.weights, attention.reference.gradients, 2**-4, "gradient of")
    return run


def wrong_subjects(run) -> set[str]:
    return set(re.findall(r"^warning: (.*?)(?:_\d+)? gave wrong results", run.stderr, re.MULTILINE))


def assert_parity(run, experiment: Experiment) -> None:
    assert_close(run.losses, experiment.reference.losses, TOLERANCE, "loss")
    assert_tensors_close(run.weights, experiment.reference.gradients, TOLERANCE, "gradient of")


@pytest.mark.parametrize("options", [[], ["--deterministic"]])
def test_a_wrong_cublas_gets_a_warning_and_parity_holds(experiment, options):
    """The verdict on the sound library is in the cache first. The last run reads its own there."""

    def train(mode: str):
        return experiment.train("--dp 2", *options, device="cuda", env={"MLC_STANDIN_BLAS": mode})

    assert train("all").stderr == ""
    first, again = train("wrong"), train("wrong")
    assert re.search(r"matmul of .* with a bias gave wrong .* in 5 of 6 ways", first.stderr)
    assert re.search(r"matmul of [\dx ]+ gave wrong .* in 2 of 3 ways", first.stderr)
    assert re.search(r"with a bias and an addend gave wrong .* in 5 of 6 ways", first.stderr)
    assert again.stderr == first.stderr
    assert_parity(first, experiment)


def test_each_gpu_has_verdicts_of_its_own(experiment, tmp_path):
    """Only GPU 1 is faulty. Sound ones neither vouch for it nor suffer from it."""

    def train(gpus: str):
        env = dict(MLC_STANDIN_BLAS="lame", MLC_CACHE_DIR=str(tmp_path), CUDA_VISIBLE_DEVICES=gpus)
        return experiment.train("--dp 2", device="cuda", env=env)

    assert train("2,3").stderr == ""
    for gpus in ("0,1", "1,2"):
        run = train(gpus)
        assert wrong_subjects(run)
        assert_parity(run, experiment)
    assert train("2,3").stderr == ""


@pytest.mark.parametrize(
    ("flags", "what"), [("--dp 2", "in the group of rank 0"), ("--pp 2", "a transfer from rank 0")]
)
def test_a_wrong_collective_ends_the_run_before_its_first_step(experiment, flags, what):
    run = experiment.train(flags, device="cuda", env={"MLC_STANDIN_NCCL": "wrong"}, status=1)
    assert re.fullmatch(
        f"error: NCCL gave a wrong answer at start-up: rank 1 .*{what};.*\n", run.stderr
    )
    assert "loss" not in run.stdout


WIDE = """
dim wide = 20480  dim narrow = 8
model wide {
  input x: [narrow]
  param up: [narrow, wide] = normal(0.5)
  param down: [wide, narrow] = normal(0.5)
  loss y = dot(tanh(dot(x, up, narrow)), down, wide)
}
train { batch = 2  steps = 1  optimizer = sgd()  lr = 0.1 }
"""


def test_collectives_are_tried_in_their_own_format_and_size(work):
    """The step gathers 320 KiB of bf16 weights."""
    flags = "--dp 2 --zero 3 --precision bf16"
    trainer = work.compile(work.model(WIDE), flags)
    data = work.tensors({"x": np.ones((2, 8), np.float32)})
    assert trainer.train(data, steps=0, device="cuda").stderr == ""
    run = trainer.train(data, steps=0, device="cuda", env={"MLC_STANDIN_NCCL": "large"}, status=1)
    assert "NCCL gave a wrong answer at start-up: rank 1" in run.stderr


def test_a_wrong_cudnn_gets_a_warning_and_is_not_used(attention):
    assert train_attention(attention).stderr == ""
    wrong, without = (train_attention(attention, CUDNN=mode) for mode in ("wrong", "none"))
    assert wrong_subjects(wrong) == {"cuDNN's attention_forward", "cuDNN's attention_backward"}
    assert without.stderr == "" and same_bits(wrong, without)
    fixed = train_attention(attention, "--deterministic", CUDNN="wrong")
    assert wrong_subjects(fixed) == {"cuDNN's attention_forward"}


@pytest.mark.parametrize("flags", ["", "--dp 2"])
def test_a_candidate_that_faults_is_ruled_out_and_the_run_goes_on(experiment, flags, tmp_path):
    env = dict(MLC_STANDIN_BLAS="faulting", MLC_CACHE_DIR=str(tmp_path))
    first, again = (experiment.train(flags, device="cuda", env=env) for _ in range(2))
    assert re.match(r"warning: .*bias epilogues for matmul .* faulted .*ing again\n", first.stderr)
    assert "faulted" not in again.stderr and "in 1 of 6 ways" in again.stderr
    assert first.stderr.endswith(again.stderr)
    assert_parity(first, experiment)


def test_engines_that_fault_are_ruled_out_one_by_one(attention):
    run = train_attention(attention, CUDNN="faulting")
    faults = re.findall(r"one of cuDNN's engines for (\w+) faulted on noise", run.stderr)
    assert faults and all(faults.count(kernel) == 2 for kernel in faults)  # a third has no room
    assert wrong_subjects(run) == {"cuDNN's attention_forward", "cuDNN's attention_backward"}


def test_a_cudnn_that_runs_nothing_gets_a_warning_until_it_is_mended(attention):
    """The broken one has the sound one's version, so the two share their verdicts."""
    for verdict in (attention.work.folder / "attention-cache").glob("*.verdict"):
        verdict.unlink()
    broken, again = (train_attention(attention, CUDNN="broken") for _ in range(2))
    warning = r"warning: none of cuDNN's engines for attention_\w+ would run.*EXECUTION_FAILED.*\n"
    assert re.fullmatch(f"({warning})+", broken.stderr) and again.stderr == broken.stderr
    assert len(set(broken.stderr.splitlines())) == broken.stderr.count("\n")  # from one rank
    mended = train_attention(attention)
    assert mended.stderr == "" and not same_bits(mended, broken)


def test_refused_epilogues_get_a_warning_unless_memory_is_short(experiment, tmp_path):
    def train(mode: str, status: int = 0, **settings: str):
        env = dict(MLC_STANDIN_BLAS=mode, MLC_CACHE_DIR=str(tmp_path), **settings)
        return experiment.train("", device="cuda", env=env, status=status)

    full = train("broken", 1, MLC_STANDIN_MEMORY=str(60 << 20))
    assert re.search(r"error: in the trial of .* out of memory .*--memory\n", full.stderr)
    broken = train("broken")
    assert re.search(r"none of cuBLASLt's bias epilogues .* would run.*NOT_SUPP", broken.stderr)
    assert_parity(broken, experiment)
    assert train("all").stderr == ""
    assert not any(re.search("refused|untried", x.read_text()) for x in tmp_path.glob("*.verdict"))


def test_a_wrong_tensor_core_kernel_gets_a_warning_and_is_not_used(attention):
    """It would win against a slow cuDNN. Without cuDNN, the plain kernel is left."""
    subjects = {f"the tensor cores' attention_{which}" for which in ("forward", "backward")}
    beside_cudnn = train_attention(attention, MMA="wrong", CUDNN="slow")
    assert wrong_subjects(beside_cudnn) == subjects
    assert same_bits(beside_cudnn, train_attention(attention))
    assert wrong_subjects(train_attention(attention, MMA="wrong", CUDNN="none")) == subjects


def test_a_slow_engine_loses_unless_the_run_is_deterministic(attention):
    quick, slow, own = (train_attention(attention, CUDNN=mode) for mode in ("all", "slow", "none"))
    assert slow.stderr == "" and same_bits(slow, own) and not same_bits(quick, own)
    fixed = train_attention(attention, "--deterministic", CUDNN="slow")
    assert same_bits(fixed, train_attention(attention, CUDNN="forward"))
    assert not same_bits(fixed, own)
    # The first of the stand-in's engines has no room, and the third is the quickest.
    entries = (attention.work.folder / "attention-cache").glob("*.verdict")
    timed = [
        re.match(r"attention.*\nrefused\nright (.*)\nright (.*)", each.read_text())
        for each in entries
    ]
    times = [(float(each[1]), float(each[2])) for each in timed if each]
    assert (0, 0) in times  # the second rank's
    assert max(times) > (0, 0) and all(a > b for a, b in times if (a, b) != (0, 0))


def test_a_wrong_amx_gets_a_warning_and_parity_holds(experiment):
    """The trainer gets a back end that is built on the stand-ins for AVX-512 and AMX."""
    flags = "--dp 2 --microbatch 1"
    library = experiment.trainer(flags).folder / "lib/libmlc_cpu.so"
    library.unlink()
    shutil.copy(BUILD / "tests/xeon/libxeon_cpu.so", library)
    sound, wrong = (
        experiment.train(flags, env={"MLC_STANDIN_AMX": mode}) for mode in ("", "wrong")
    )
    assert "AMX" in sound.stdout and sound.stderr == ""
    assert wrong_subjects(wrong) and all(
        each.startswith("AMX's matmul") for each in wrong_subjects(wrong)
    )
    assert_parity(sound, experiment)
    assert_parity(wrong, experiment)


# The second GELU has no bias and is written another way. The third has another constant.
ACTIVATIONS = """
dim rows = 6
dim embed = 16
dim hidden = 24
fn like_gelu(x, cubic) {
  return sigmoid(sqrt(8 / pi) * x * (1 + cubic * x * x)) * x
}
fn up(x, bias) {
  return linear(rms_norm(x, embed) as "norm", embed, hidden, bias = bias, std = 0.25)
}
fn down(h) {
  return linear(h, hidden, embed, std = 0.1)
}
model activations {
  input x: [rows, embed]
  let y = x + down(gelu_tanh(up(x, true) as "a")) as "b"
  y = y + down(like_gelu(up(y, false) as "c", 0.044715)) as "d"
  y = y + down(like_gelu(up(y, true) as "e", 0.05)) as "f"
  loss square = y * y
}
train { batch = 2 steps = 1 optimizer = sgd() lr = 1 }
"""


def test_gelu_is_right_as_an_epilogue_and_as_a_kernel(work):
    x = np.random.default_rng(0).normal(size=(2, 6, 16)).astype(np.float32)
    experiment = Experiment(work, work.tensors({"x": x}), ACTIVATIONS, batch=2, steps=1)
    for mode in ("all", "unfused", "wrong"):
        run = experiment.train("--precision bf16", device="cuda", env={"MLC_STANDIN_BLAS": mode})
        assert_close(run.losses, experiment.reference.losses, 2**-8, "loss")
        assert_tensors_close(run.weights, experiment.reference.gradients, 2**-4, "gradient of")
        assert (run.stderr == "") == (mode != "wrong")
    ways = re.findall(r"x 16( with a bias)?, and its GELU, gave .* in (\d of \d)", run.stderr)
    assert set(ways) == {(" with a bias", "8 of 9"), ("", "5 of 6")}
