"""ZeRO's shares on real trainers: those that are padded, and lookups that work on them."""

import re

import pytest

from parity import LENGTH, TINY, Experiment, language_model


def assert_only_shares_are_padded(trainer) -> None:
    dims = re.findall(r"^dim (?!batch).*", trainer.ir("shard"), re.MULTILINE)
    assert any("overhang" in dim for dim in dims)
    assert not any("padded" in dim for dim in dims)


@pytest.fixture(scope="module")
def tiny(shared_work):
    data = shared_work.tokens(examples=15, length=LENGTH, vocab=200)
    return language_model(shared_work, "tiny", data, layers=1, embed=8, vocab=200)


@pytest.fixture(scope="module")
def untied(shared_work):
    text = TINY.replace("dot(x, table, embed)", 'linear(x, embed, vocab) as "head"')
    data = shared_work.tokens(examples=15, length=LENGTH, vocab=64)
    return Experiment(shared_work, data, text, layers=1, vocab=64)


# The stand-ins' fresh memory is NaN, and so is the room at the end of a gradient.
@pytest.mark.parametrize(
    ("flags", "device"),
    [("--zero 1", "cuda"), ("--zero 2 --offload params", "cpu"), ("--zero 3", "cuda")],
)
def test_uneven_shares_have_parity(tiny, flags, device):
    flags = f"--dp 3 --microbatch 1 {flags}"
    tiny.assert_parity(flags, device)
    assert_only_shares_are_padded(tiny.trainer(flags))
    looks_up_in_share = re.search(
        r"= take .* partial sum\(vocab\)@dp", tiny.trainer(flags).ir("shard")
    )
    assert bool(looks_up_in_share) == ("--zero 3" in flags)


@pytest.mark.parametrize("device", ["cpu", "cuda"])
def test_rows_of_a_table_that_is_split_by_columns_travel_alone(untied, device):
    flags = "--dp 2 --microbatch 1 --zero 3"
    untied.assert_parity(flags, device)
    assert ".sent_rows = 7" in (untied.trainer(flags).folder / "train.c").read_text()
