"""What a CI run adds to the default tests: a tenth of the long ones, and random seeds of its own.

MLC_TEST_COMMIT, a hexadecimal number, decides both. .ci/run sets it to the commit's hash, so a run
can be repeated, and the values 0 to 9 give the ten slices. Without it there is neither.
"""

import itertools
import os

SLICES = 10
USUAL_SECONDS = 8  # for a test whose `long` mark gives none
SEEDS_FOR_A_COMMIT = 1000

COMMIT = os.environ.get("MLC_TEST_COMMIT")


def slice_of(commit):
    return int(commit, 16) % SLICES


def first_seed(commit):
    """Above the seeds that tests name."""
    return (1 + int(commit[:7], 16)) * SEEDS_FOR_A_COMMIT


def fresh_seeds(count, wanted=lambda seed: True, commit=COMMIT):
    if not commit:
        return []
    return list(itertools.islice(filter(wanted, itertools.count(first_seed(commit))), count))


def divide(seconds):
    """Splits the keys of `seconds` into slices of about equal time. The longest is placed first,
    and each goes to the slice that is shortest so far."""
    slices = [[] for _ in range(SLICES)]
    for test in sorted(seconds, key=seconds.get, reverse=True):
        min(slices, key=lambda tests: sum(map(seconds.get, tests))).append(test)
    return slices


def select(items):
    """Marks this commit's slice, and moves it to the front, so that no long test starts last."""
    marks = {item: item.get_closest_marker("long") for item in items}
    seconds = {
        item: mark.kwargs.get("seconds", USUAL_SECONDS) for item, mark in marks.items() if mark
    }
    chosen = divide(seconds)[slice_of(COMMIT)]
    for item in chosen:
        item.add_marker("in_slice")
    items.sort(key=lambda item: item not in chosen)
