"""The trainer's checks of its fast paths, on stand-ins that are told to be wrong."""

import re

import pytest

from harness import assert_close, assert_tensors_close
from parity import LENGTH, TINY, TOLERANCE, VOCAB, Experiment

# Only a product that another reads adds its own bias.
BIASED = TINY.replace(
    "linear(h, hidden", 'linear(linear(h, hidden, wide, bias = true) as "mid", wide'
)


@pytest.fixture(scope="module")
def experiment(shared_work):
    data = shared_work.tokens(examples=15, length=LENGTH, vocab=VOCAB)
    return Experiment(shared_work, data, f"dim wide = 8\n{BIASED}")


def wrong_subjects(run) -> list[str]:
    return re.findall(r"^warning: (.*) gave wrong results", run.stderr, re.MULTILINE)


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
    assert re.search(r"product of .* with a bias gave wrong .* in 5 of 6 ways", first.stderr)
    assert re.search(r"product of [\dx ]+ gave wrong .* in 2 of 3 ways", first.stderr)
    assert re.search(r"with a bias and an addend gave wrong .* in 5 of 6 ways", first.stderr)
    assert again.stderr == first.stderr
    assert_parity(first, experiment)


@pytest.mark.parametrize(
    ("flags", "what"), [("--dp 2", "in the group of rank 0"), ("--pp 2", "a transfer from rank 0")]
)
def test_a_wrong_collective_ends_the_run_before_its_first_step(experiment, flags, what):
    run = experiment.train(flags, device="cuda", env={"MLC_STANDIN_NCCL": "wrong"}, status=1)
    assert re.fullmatch(
        f"error: NCCL gave a wrong answer at start-up: rank 1 .*{what};.*\n", run.stderr
    )
    assert "loss" not in run.stdout
