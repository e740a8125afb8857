"""--init and --export: Hugging Face folders, prefixes, subsets and types."""

import json

import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

from harness import SIMULATE_GPU, run
from tiny_model import (
    BATCH,
    MODEL,
    SEQ,
    SHAPES,
    SPLIT,
    VOCAB,
    compile_tiny,
    only_error,
    random_weights,
)

CONFIG = {"model_type": "tiny", "torch_dtype": "float64", "dropout": 0.1, "scale": 1 / 3}
INDEX = "model.safetensors.index.json"
SHARDS = ("model-00001-of-00002.safetensors", "model-00002-of-00002.safetensors")
TWO_COPIES = """
dim n = 3
fn copy() {
  param w: [n] = 7
  param lora: [n] = 5
  return sum(w * lora, n)
}
model two {
  let ours = copy() as "policy"
  let theirs = copy() as "reference"
  loss apart = ours - theirs
}
train {
  batch = 1
  steps = 1
  optimizer = sgd()
  lr = 0.125
  trainable = "policy.*"
}
"""


@pytest.fixture(scope="module")
def alone(shared_work):
    return compile_tiny(shared_work)


@pytest.fixture(scope="module")
def split(shared_work):
    return compile_tiny(shared_work, SPLIT)


@pytest.fixture(scope="module")
def two_copies(shared_work):
    return shared_work.compile(shared_work.model(TWO_COPIES))


def convert(work, trainer, *options, device="cpu", **how):
    """Loads and exports, with no step between."""
    command = [trainer.folder / "train", "--steps", 0, "--out", work.new_path("run"), *options]
    command = [SIMULATE_GPU, *command] if device == "cuda" else [*command, "--device", "cpu"]
    return run(*command, cwd=work.folder, **how)


def refusal(work, trainer, *options):
    """The message of a run that ends before its first line, and changes no file."""
    before = contents(work.folder)
    result = convert(work, trainer, *options, status=1)
    assert result.stdout == ""
    assert contents(work.folder) == before
    return only_error(result)


def contents(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def names(folder):
    return {path.name for path in folder.iterdir()}


def model_folder(work, weights):
    """In two shards, with a tokenizer and a file that is no part of the model."""
    (folder := work.new_path("lr=0.1")).mkdir()
    weight_map = {name: SHARDS[i % 2] for i, name in enumerate(weights)}
    for shard in set(weight_map.values()):
        save_file({n: weights[n] for n in weights if weight_map[n] == shard}, folder / shard)
    (folder / INDEX).write_text(json.dumps({"weight_map": weight_map}))
    (folder / "config.json").write_text(json.dumps(CONFIG))
    (folder / "notes.txt").write_text("mine")
    (blob := work.new_path("blob")).write_text("a b")
    (folder / "merges.txt").symlink_to(blob)
    return folder


def assert_holds(path, expected, dtype=np.float32):
    actual = load_file(path)
    assert actual.keys() == expected.keys()
    for name, array in expected.items():
        np.testing.assert_array_equal(actual[name], np.array(array, dtype), strict=True)


@pytest.mark.parametrize("device", ["cpu", "cuda"])
def test_a_sharded_folder_passes_through_split_ranks(work, split, device):
    weights = random_weights()
    # The numbers of fp16 that are easiest to get wrong: ties, the smallest, and the largest.
    weights["up"][0, :6] = [1 + 2**-11, 1 + 3 * 2**-11, 2**-25, 3 * 2**-25, 2**-14 - 2**-26, 65519]
    origin = model_folder(work, {f"transformer.{name}": array for name, array in weights.items()})
    options = ["--init", origin, "--export", "new/tuned/", "--export-dtype", "fp16"]
    convert(work, split, *options, device=device)
    out = work.folder / "new" / "tuned"
    assert_holds(out / "model.safetensors", weights, np.float16)
    assert names(out) == {"model.safetensors", "config.json", "merges.txt"}
    assert (out / "merges.txt").read_text() == "a b"
    assert not (out / "merges.txt").is_symlink()
    config = json.loads((out / "config.json").read_text())
    assert config == CONFIG | {"dtype": "float16", "torch_dtype": "float16"}
    assert not list(work.folder.rglob(".*"))


@pytest.mark.sanitized
def test_an_export_replaces_its_init_folder_and_keeps_the_rest(work, alone):
    weights = random_weights(np.float16)
    unused = {"lm_head.weight": weights["table"], "h.0.attn.bias": np.ones(2, bool)}
    folder = model_folder(work, weights | unused)
    for _ in range(2):
        convert(work, alone, "--init", folder, "--export", folder)
        assert_holds(folder / "model.safetensors", weights)
        assert names(folder) == {"model.safetensors", "config.json", "merges.txt", "notes.txt"}


@pytest.mark.sanitized
def test_an_export_destroys_nothing_that_it_does_not_replace(work, alone):
    weights = random_weights()
    folder, single = model_folder(work, weights), work.tensors(weights)
    untied = model_folder(work, weights | {"lm_head.weight": -weights["table"]})
    (project := work.new_path("project")).mkdir()
    (project / "config.json").write_text('{"port": 80}')
    for init, options, cause in [
        (folder, [folder, "--export-only", "* !up"], "without 'up', transformers would start"),
        (single, [single, "--export-only", "* !up"], "the tensor 'up', which the export lacks"),
        (folder, [untied], "the tensor 'lm_head.weight'"),
        (folder, [folder / SHARDS[0]], "one shard of"),
        (folder, [project], "not a model's config"),
        (folder, [folder / "notes.txt"], "is not a folder"),
        (folder, ["new", "--export-only", "[gu]*"], "selects no parameter"),
        (single, ["new"], "needs the config.json of an --init folder"),
    ]:
        assert cause in refusal(work, alone, "--init", init, "--export", *options)


@pytest.mark.sanitized
def test_a_failed_export_leaves_the_old_one(work, alone):
    folder = model_folder(work, random_weights() | {"gain": np.array(65520, np.float32)})
    before = contents(folder)
    options = ["--init", folder, "--export", folder, "--export-dtype", "fp16"]
    assert "'gain' has a number too large" in only_error(convert(work, alone, *options, status=1))
    assert contents(folder) == before


@pytest.mark.sanitized
def test_a_damaged_folder_is_refused(work, alone):
    def index(shard):
        return json.dumps({"weight_map": dict.fromkeys(SHAPES, shard)})

    outside = work.tensors(random_weights())
    for name, content, cause in [
        (SHARDS[1], None, f"{SHARDS[1]} is missing"),
        (SHARDS[1], "version https://git-lfs.github.com/spec/v1", "Git LFS pointer"),
        (SHARDS[1], "@\0\0\0\0\0\0\0{", f"{SHARDS[1]} is truncated"),
        (INDEX, None, "has neither model.safetensors nor"),
        (INDEX, '{"weight_map": {', "index.json is damaged: it is not valid JSON"),
        (INDEX, '{"weight_map": []}', "no weight_map"),
        (INDEX, index(1), "no file name for 'table'"),
        (INDEX, index(f"../{outside.name}"), "not a plain file name"),
        (INDEX, index(str(outside)), "not a plain file name"),
        (INDEX, index(".."), "not a plain file name"),
        (INDEX, index(SHARDS[0]), f"{SHARDS[0]} has no tensor 'up', which"),
        ("config.json", "[]", "config.json is damaged"),
    ]:
        folder = model_folder(work, random_weights())
        (folder / name).unlink()
        if content:
            (folder / name).write_text(content)
        message = refusal(work, alone, "--init", folder, "--export", "new")
        assert cause in message
        assert str(folder) in message


@pytest.mark.sanitized
def test_prefixes_repeats_and_subsets(work, two_copies):
    base = model_folder(work, {"w": np.float16([1, 2, 3])})
    adapter = work.tensors(
        {"policy.lora": np.float32([4, 5, 6]), "policy.w": np.float32([0, 1, 0])}
    )
    both = ["--init", f"policy.={base}", "--init", f"reference.={base}"]
    partial = ["--init-partial", "*.l?ra"]

    convert(work, two_copies, *both, "--init", adapter, *partial, "--export", "all.safetensors")
    policy = {"policy.w": [0, 1, 0], "policy.lora": [4, 5, 6]}
    reference = {"reference.w": [1, 2, 3], "reference.lora": [5, 5, 5]}
    assert_holds(work.folder / "all.safetensors", policy | reference)

    convert(work, two_copies, *both, *partial, "--export", "out", "--export-only", "ref* !*lora")
    assert_holds(work.folder / "out" / "model.safetensors", {"w": [1, 2, 3]})

    for options, cause in [
        (both, "has no tensor 'lora', which the model needs as "),
        (both[:2] + partial, "'reference.w' begins with the prefix of no --init"),
        ([*both, *partial, "--init", f"policy={base}"], "it gives names like 'policyw'"),
    ]:
        assert cause in refusal(work, two_copies, *options)


@pytest.mark.sanitized
def test_bf16_is_rounded_to_even_and_read_back(work, alone):
    weights = {name: np.full(shape, 1 + 3 * 2**-8, np.float32) for name, shape in SHAPES.items()}
    folder = model_folder(work, weights)
    convert(work, alone, "--init", folder, "--export", "narrow", "--export-dtype", "bf16")
    assert json.loads((work.folder / "narrow" / "config.json").read_text())["dtype"] == "bfloat16"
    convert(work, alone, "--init", "narrow", "--export", "wide.safetensors")
    rounded = {name: np.full(shape, 1 + 2**-6) for name, shape in SHAPES.items()}
    assert_holds(work.folder / "wide.safetensors", rounded)


def test_frozen_weights_come_back_as_they_came(work):
    trainer = work.compile(work.model(MODEL), "--tp 2", trainable='"gain"')
    weights = random_weights()
    path, options = work.tensors(weights), ["--data", work.tokens(BATCH, SEQ, VOCAB)]
    convert(work, trainer, "--init", path, "--export", path)
    assert_holds(path, weights)

    options += ["--init", path, "--out", "run", "--export", "trained.safetensors"]
    for steps in (1, 2):  # the second resumes, from a checkpoint with 16 bits of each
        run(trainer.folder / "train", *options, "--steps", steps, cwd=work.folder)
        exported = load_file(work.folder / "trained.safetensors")
        assert exported["gain"] != weights["gain"]
        assert_holds(work.folder / "trained.safetensors", weights | {"gain": exported["gain"]})
