"""ZeRO over ranks that divide no dimension: the shares are padded, and nothing else is."""

import re

import pytest

from parity import language_model


def assert_only_shares_are_padded(trainer) -> None:
    dims = re.findall(r"^dim (?!batch).*", trainer.ir("shard"), re.MULTILINE)
    assert any("overhang" in dim for dim in dims)
    assert not any("padded" in dim for dim in dims)


@pytest.fixture(scope="module")
def tiny(shared_work):
    return language_model(shared_work, "tiny", layers=1, embed=8)


# The stand-ins' fresh memory is NaN, and so is the room at the end of a gradient.
@pytest.mark.parametrize(
    ("flags", "device"),
    [("--zero 1", "cuda"), ("--zero 2 --offload params", "cpu"), ("--zero 3", "cuda")],
)
def test_uneven_shares_have_parity(tiny, flags, device):
    flags = f"--dp 3 --microbatch 1 {flags}"
    tiny.assert_parity(flags, device)
    assert_only_shares_are_padded(tiny.trainer(flags))
