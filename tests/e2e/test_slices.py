"""Ten slices hold every long test, and a commit decides its slice and its seeds."""

import re
import sys

import slices
from harness import ROOT, run


def test_slices_hold_every_test_once_and_take_equal_times():
    seconds = {f"short {n}": 5 for n in range(200)} | {f"long {n}": 30 * n for n in range(1, 6)}
    divided = slices.divide(seconds)
    assert sorted(test for tests in divided for test in tests) == sorted(seconds)
    times = [sum(seconds[test] for test in tests) for tests in divided]
    assert len(times) == 10 and max(times) - min(times) <= 10
    assert [slices.slice_of(str(digit)) for digit in range(10)] == list(range(10))


def test_a_commit_decides_its_seeds():
    def seeds(commit):
        return slices.fresh_seeds(3, lambda seed: seed % 2, commit)

    assert seeds("0") == [1001, 1003, 1005] and seeds("a") == [11001, 11003, 11005]
    assert seeds(None) == []


def test_pytest_adds_the_commits_slice_and_seeds_to_the_default_tests():
    def collected(commit):
        files = ["tests/e2e/test_overlap.py", "tests/e2e/test_random_trainers.py"]
        command = [sys.executable, "-m", "pytest", "--collect-only", "-q", *files]
        printed = run(*command, cwd=ROOT, env={"MLC_TEST_COMMIT": commit}).stdout
        return set(re.findall(r"^tests/e2e/(.*::.*)", printed, re.M))

    default, first, second = map(collected, ["", "0", "1"])
    assert first & second == default
    for added in first - default, second - default:
        assert sum(test.startswith("test_random_trainers") for test in added) >= 20
        assert any(test.startswith("test_overlap") for test in added)
