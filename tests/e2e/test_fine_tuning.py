"""The models of examples/fine-tuning, against PEFT and transformers."""

import copy

import numpy as np
import peft
import pytest
import torch

from harness import assert_close, assert_tensors_close, mlc
from parity import TOLERANCE
from published import (
    BATCH,
    GRADIENTS,
    LENGTH,
    VOCAB,
    gradients_of,
    imported,
    load_examples,
    next_token_loss,
    random_model,
    saved,
    shake,
)


def packed_documents(lengths):
    """Examples as `mlc-tokenize pairs` packs them, and the same documents one by one."""
    random = np.random.default_rng(0)
    rows, documents = np.full((4, len(lengths), LENGTH), -1, np.int32), []
    for row, row_lengths in enumerate(lengths):
        start = 0
        for segment, length in enumerate(row_lengths):
            tokens, targets = random.integers(VOCAB, size=(2, length))
            targets[: length // 2] = -1
            fields = [tokens, targets, range(length), [segment] * length]
            rows[:, row, start : start + length] = fields
            documents.append((torch.tensor(tokens[None]), torch.tensor(targets[None])))
            start += length
    return dict(zip(["tokens", "targets", "positions", "segments"], rows, strict=True)), documents


@pytest.mark.parametrize(
    "how", [dict(examples=["lora", "instruct"]), dict(options="--lora 8 --task conversations")]
)
def test_lora_on_packed_documents_has_the_gradients_of_peft_on_each_alone(work, how):
    model = random_model("qwen3")
    folder = saved(work, model)
    model.add_adapter(peft.LoraConfig(r=8, lora_alpha=16, target_modules="all-linear"))
    adapter = {name: p for name, p in model.named_parameters() if p.requires_grad}
    shake(adapter.values(), seed=1)
    start = work.tensors({name: p.numpy() for name, p in model.get_adapter_state_dict().items()})
    examples, documents = packed_documents([(3, 5), (2, 1, 3), (7,)])

    source = imported(work, folder, GRADIENTS, **how)
    ours = work.compile(source, "--precision fp32", seq=LENGTH).train(
        work.tensors(examples), "--init", folder, "--init", start, "--export-only", "*.lora_*"
    )
    model.double()
    total = sum(next_token_loss(model, *document, reduction="sum") for document in documents)
    loss = total / np.count_nonzero(examples["targets"] >= 0)
    loss.backward()
    gradients = {name.replace(".default", ""): g for name, g in gradients_of(model).items()}
    assert_close(ours.losses, [loss.item()], TOLERANCE, "loss")
    assert_tensors_close(ours.weights, gradients, TOLERANCE, "gradient of")


def test_lora_plans_two_bytes_for_a_frozen_parameter(work):
    layers = 2
    plan = work.compile("fine-tuning/lora", layers=layers, seq=64).plan
    embed, hidden, keys = 576, 1536, 192
    trained = layers * 8 * (9 * embed + 2 * keys + 3 * hidden)
    frozen = plan["parameters"] - trained
    kept = sum(plan["memory"][kind] for kind in ("parameters", "gradients", "optimizer"))
    assert 2 * frozen <= kept - 16 * trained <= 2.02 * frozen


def test_dpo_has_the_gradients_of_its_formula_in_pytorch(work):
    policy = random_model("qwen3", num_hidden_layers=1)
    reference = copy.deepcopy(policy).requires_grad_(False)
    shake(reference.parameters(), seed=1)
    folders = saved(work, policy), saved(work, reference)
    flat = load_examples(work.tokens(2 * BATCH, LENGTH, VOCAB))
    data = work.tensors({name: x.view(BATCH, 2, LENGTH).numpy() for name, x in flat.items()})

    source = imported(work, folders[0], GRADIENTS, examples=["dpo"])
    options = ["--init", folders[0], "--init", f"reference.={folders[1]}"]
    ours = work.compile(source, "--precision fp32", seq=LENGTH).train(
        data, *options, "--export-only", "* !reference.*"
    )

    def log_likelihood(model):
        return -next_token_loss(model.double(), **flat, reduction="none").view(BATCH, 2, -1).sum(-1)

    chosen, rejected = (0.1 * (log_likelihood(policy) - log_likelihood(reference))).T
    loss = -torch.nn.functional.logsigmoid(chosen - rejected).mean()
    loss.backward()
    assert_close(ours.losses, [loss.item()], TOLERANCE, "loss")
    assert_close(ours.metrics[0]["metrics"]["accuracy"], (chosen > rejected).float().mean(), 1e-6)
    assert_tensors_close(ours.weights, gradients_of(policy), TOLERANCE, "gradient of")


@pytest.mark.parametrize("examples", [["lora", "instruct"], ["dpo"]])
def test_the_variants_keep_their_value_when_split(work, examples):
    source = imported(work, saved(work, random_model("gpt2")), examples=examples)
    mlc("verify", source, "--dp", 2, "--tp", 2, "--pp", 2, "-D", "batch=3", "-D", "p_attention=0.1")
