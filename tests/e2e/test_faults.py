"""Faults that users of other trainers have reported, each ruled out by its smallest test.
docs/internals/testing.md has the whole list, with those that unit tests cover."""

import itertools
import math
import re

import numpy as np
import pytest

from harness import ROOT, assert_close
from parity import LENGTH, SETTINGS, SIZES, TINY, VOCAB, Experiment, language_model


def examples_with_labels(work, *counts):
    """One example for each count, with that many targets."""
    random = np.random.default_rng(1)
    tokens, targets = random.integers(VOCAB, size=(2, len(counts), LENGTH), dtype=np.int32)
    targets[np.arange(LENGTH) >= np.array(counts)[:, None]] = -1
    return work.tensors({"tokens": tokens, "targets": targets})


def test_copies_of_a_norm_weight_stay_bit_identical(work):
    # Each rank has a copy of `gain` and some rows of `mirror`, whose gradient is that copy.
    model = """
    dim seq = 7  dim embed = 6  dim hidden = 4
    model mirrored {
      input x: [seq, embed]
      param gain: [embed] = 1
      param mirror: [hidden, embed] = 0
      let h = tanh(linear(x * rsqrt(mean(x * x, embed)) * gain, embed, hidden) as "up")
      loss fit = pow(gain * (linear(h, hidden, embed) as "down") - x, 2)
      loss shown = mirror * stop_gradient(gain)
    }
    train { batch = 1 steps = 1 optimizer = sgd() lr = 1 }
    """
    data = work.tensors({"x": np.random.default_rng(0).normal(size=(15, 7, 6)).astype("f")})
    experiment, flags = Experiment(work, data, model), "--tp 2 --shard tp=hidden,seq"
    outcome = experiment.assert_parity(flags)
    sharded = experiment.trainer(flags).ir("shard")
    assert 'param "gain" : f32[embed]' in sharded
    assert 'param "mirror" : f32[hidden@tp, embed]' in sharded
    assert np.all(outcome.grad_norms > SETTINGS["clip"])
    copies = outcome.gradients["mirror"]
    assert np.all(copies != 0)
    assert np.all(copies == copies[0])


@pytest.mark.parametrize(
    "flags",
    [
        "--dp 3 --tp 2 --zero 0 --shard tp=hidden,vocab",  # each bias's gradient
        "--dp 3 --tp 2 --zero 2 --shard tp=hidden",  # the table's, scattered in the loop
        "--dp 2 --tp 3 --zero 0 --shard tp=hidden,vocab",  # the norm that clips
        "--dp 3 --pp 2 --zero 3",  # the first value of `fixed`, on two stages
    ],
)
def test_copies_stay_bit_identical_though_each_group_sums_in_its_own_order(work, flags):
    model = """
    dim vocab = 12  dim seq = 3  dim embed = 12  dim hidden = 6
    fn unit(x) { return x / sqrt(sum(x * x, vocab)) }
    model copied {
      input tokens: [seq] of vocab
      input targets: [seq] of vocab
      param table: [vocab, embed] = normal(1)
      param fixed: [vocab, embed] = unit(normal(1))
      let x = take(table + fixed, tokens, vocab)
      for i in 0..2 {
        let h = tanh(linear(x, embed, hidden) as "up.{i}")
        x = x + tanh(linear(h, hidden, embed, bias = true) as "down.{i}")
      }
      loss next = cross_entropy(dot(x, table + fixed, embed), targets, vocab) where targets >= 0
    }
    train { batch = 6 steps = 24 optimizer = adamw() lr = 0.1 clip = 0.01 trainable = "* !fixed" }
    """
    trainer = work.compile(work.model(model), f"--precision fp32 {flags}")
    run = trainer.train(work.tokens(examples=24, length=3, vocab=12), device="cuda")
    assert list(run.folder.rglob("manifest.json")), "only a save compares the copies"
    assert run.stderr == ""


@pytest.mark.parametrize("zero", range(4))
def test_a_tied_embedding_sums_the_gradients_of_both_stages(small, zero):
    experiment, flags = small("tiny"), f"--pp 2 --dp 2 --microbatch 1 --zero {zero}"
    experiment.assert_parity(flags)
    assert experiment.trainer(flags).ir("pipeline").count('= param "table"') == 2


@pytest.mark.parametrize("flags", ["--tp 2 --pp 2 --shard tp=experts,heads,vocab,seq", "--ep 2"])
def test_the_norm_counts_every_weight_once(small, flags):
    outcome = small("moe", clip=0, layers=1).assert_parity(flags)
    squares = sum(np.sum(np.float64(gradient) ** 2) for gradient in outcome.gradients.values())
    assert_close(outcome.grad_norms[-1], math.sqrt(squares), 1e-6)


def test_the_loss_is_a_mean_over_the_labels_of_the_whole_batch(work):
    experiment = language_model(work, "tiny", examples_with_labels(work, 1, 7), batch=2)
    for flags in ("--microbatch 1", "--dp 2", "--cp 2", "--pp 2 --microbatch 1"):
        experiment.assert_parity(flags)


def test_a_term_leaves_out_the_gaps_of_its_target(work):
    model = """
    dim vocab = 4  dim seq = 2
    model m {
      input targets: [seq] of vocab
      param logits: [vocab] = iota(vocab)
      loss next = cross_entropy(logits, targets, vocab)
    }
    train { batch = 1 steps = 1 optimizer = sgd() lr = 1 }
    """
    data = work.tensors({"targets": np.array([[3, -1]], np.int32)})
    run = work.compile(work.model(model)).train(data)
    logits = np.arange(4)
    chances = np.exp(logits) / np.exp(logits).sum()
    assert_close(run.losses, [0.440190], 1e-5)
    assert_close(run.weights["logits"], logits - chances + [0, 0, 0, 1], 1e-6)


def test_a_shard_or_a_batch_with_no_labels_gives_no_nan(work):
    # The second rank has no label in the first and third steps, and neither has one in the second.
    experiment = language_model(work, "tiny", examples_with_labels(work, 7, 0, 0, 0), batch=2)
    outcome = experiment.assert_parity("--dp 2")
    assert outcome.losses[0] > 0
    assert outcome.losses[1] == outcome.grad_norms[1] == 0
    assert all(np.isfinite(weight).all() for weight in outcome.weights.values())


def test_the_order_in_which_streams_run_changes_no_bit(small):
    first, second = (
        small("tiny").train(
            "--pp 2 --dp 2 --microbatch 1", device="cuda", env={"MLC_STANDIN_PRIORITY": priority}
        )
        for priority in ("forward", "reverse")
    )
    assert first.export.read_bytes() == second.export.read_bytes()


@pytest.mark.parametrize("device", ["cpu", "cuda"])
def test_vocabulary_padding_stays_out_of_the_softmax(work, device):
    model = work.model(TINY.replace("normal(1)", "0"))
    trainer = work.compile(model, "--tp 4 --shard tp=vocab --dump-ir", vocab=11, layers=0)
    assert "dim vocab = 11 padded" in trainer.ir("comm")
    run = trainer.train(work.tokens(4, LENGTH, 11), steps=1, device=device)
    assert_close(run.losses, [math.log(11)], 1e-6)


def test_recomputation_draws_the_same_dropout_mask(small):
    experiment = small("tiny", p_drop=0.5)
    outcome = experiment.assert_parity("--recompute full")
    assert " recomputed" in experiment.trainer("--recompute full").ir("checkpoint")
    assert outcome.losses[0] != small("tiny").reference.losses[0]


@pytest.mark.sanitized
def test_initial_weights_and_dropout_do_not_depend_on_the_layout(small):
    experiment, flags = small("tiny", p_drop=0.5), "--dp 2 --tp 3 --pp 2 --microbatch 1"
    experiment.assert_parity(flags)
    whole, split = (
        experiment.trainer(layout).train(experiment.data, steps=0).weights
        for layout in (experiment.one_rank, flags)
    )
    assert whole.keys() == split.keys()
    for name, weight in whole.items():
        assert np.array_equal(split[name], weight), name
    matrices = [np.sort(weight, axis=None) for weight in whole.values() if weight.ndim == 2]
    assert not any(np.array_equal(a, b) for a, b in itertools.combinations(matrices, 2))


# Under bf16, each example adds `batch * x / batch` to the gradient of each weight.
SUMMING = """
dim from = 1  dim to = 2
model summing {
  input x: [from]
  param w: [to, from] = 1
  loss total = 1000 * sum(dot(x, w, from), to)
}
train { batch = 1000 steps = 1 optimizer = sgd() lr = 1 }
"""


def test_a_thousand_microbatches_sum_in_float32(work):
    trainer = work.compile(work.model(SUMMING), "--precision bf16 --microbatch 1")
    run = trainer.train(work.tensors({"x": np.ones((1000, 1), "f")}))
    assert np.all(run.weights["w"] == 1 - 1000)


def test_a_thousand_small_updates_are_not_rounded_away(work):
    trainer = work.compile(work.model(SUMMING), "--precision bf16", batch=1, steps=1000, lr=1e-8)
    run = trainer.train(work.tensors({"x": np.ones((1, 1), "f")}))
    # Each of the updates rounds by up to 2^-25.
    assert_close(run.weights["w"], np.full((2, 1), 0.99), 1000 * 2**-25)


def test_rotary_angles_are_float32_under_bf16(work):
    model = """
    dim seq = 8192  dim one = 1  dim pair = 2  dim freq = 2
    fn gradient(w, g) { return g }
    model rotary {
      input x: [seq, one]
      param ones: [pair, freq, one] = 1
      param shown: [seq, pair, freq] = 0
      loss total = sum(shown * rope(dot(x, ones, one), seq, pair, freq), (seq, pair, freq))
    }
    train { batch = 1 steps = 1 optimizer = gradient() lr = 1 trainable = "shown" }
    """
    trainer = work.compile(work.model(model), "--precision bf16")
    rotated = trainer.train(work.tensors({"x": np.ones((1, 8192, 1), "f")})).weights["shown"]
    angle = np.arange(8192)[:, None] * [1, 10000**-0.5]
    expected = np.stack([np.cos(angle) - np.sin(angle), np.cos(angle) + np.sin(angle)], axis=1)
    assert_close(rotated, expected, 2**-7)
    assert not np.array_equal(rotated[8190], rotated[8191])


def test_an_expert_with_no_tokens_gets_a_zero_gradient(work):
    # This softmax hides the prelude's, and sends every token to the first expert.
    router = "fn softmax(x, over) { return sigmoid(x) - iota(over) }"
    data, sizes = work.tokens(15, LENGTH, VOCAB), SIZES["moe"] | dict(layers=1, experts=2, picks=1)
    experiment = Experiment(work, data, router, "moe", **sizes)
    busy, idle = experiment.assert_parity("--ep 2 --zero 3").gradients["blocks.0.moe.up"]
    assert busy.any()
    assert not idle.any()


def test_fewer_microbatches_than_stages_do_not_hang(small):
    small("tiny", layers=5).assert_parity("--pp 4 --microbatch 5")


@pytest.mark.parametrize("stages", [2, 3, 4])
def test_layers_that_do_not_divide_among_the_stages_are_all_kept(small, stages):
    outcome = small("tiny", layers=5).assert_parity(f"--pp {stages} --microbatch 2")
    assert all(outcome.gradients[f"h.{layer}.up.weight"].any() for layer in range(5))


def test_more_ranks_than_key_heads_all_do_attention(small):
    experiment = small("llama", layers=1, kv_heads=1, group=4, freq=8)
    experiment.assert_parity("--tp 2")
    assert re.search(r"= attention .*group@tp", experiment.trainer("--tp 2").ir("comm"))


def test_loading_training_and_exporting_fit_in_the_planned_peak(small):
    experiment, flags = small("gpt2"), "--tp 2"
    peak = experiment.trainer(flags).plan["memory"]["peak"]
    options = ["--eval-data", experiment.data, "--eval-every", 2]
    capped = experiment.train(flags, *options, device="cuda", env={"MLC_STANDIN_MEMORY": str(peak)})
    assert len(capped.evaluations) == 2
    assert_close(capped.losses, experiment.reference.losses, 1e-5)
    assert capped.weights.keys() == experiment.start.keys()
    env = {"MLC_STANDIN_MEMORY": str(peak // 2)}
    assert "memory" in experiment.train(flags, device="cuda", env=env, status=1).stderr


def test_the_docs_name_tests_that_exist():
    table = (
        (ROOT / "docs" / "internals" / "testing.md").read_text().partition("| Ruled out by |")[2]
    )
    named = set(re.findall(r"`(\w+)`", table.partition("\n\n")[0]))
    sources = "".join(path.read_text() for path in ROOT.glob("tests/*/test_*"))
    assert named
    assert named <= set(re.findall(r"^(?:def|static void) (\w+)\(", sources, re.M))


def test_rotary_positions_are_global_under_context_parallelism(small):
    experiment = small("llama")
    experiment.assert_parity("--cp 2")
    assert re.search(r"dim seq = 7 padded 8 striped", experiment.trainer("--cp 2").ir("shard"))
