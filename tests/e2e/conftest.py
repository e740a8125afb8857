import os
import signal
import sys
from functools import cache, partial

import pytest

import slices
from cluster import two_hosts
from harness import MLC, OFFLINE, Workspace
from parity import language_model


@pytest.hookimpl(tryfirst=True)
def pytest_cmdline_main(config):
    """Starts pytest again under tests/offline, unless only the tests that download are wanted."""
    if not os.environ.get("MLC_TEST_NETWORK") and config.option.markexpr != "online":
        config.pluginmanager.getplugin("capturemanager").stop_global_capturing()
        os.execv(OFFLINE, [OFFLINE, sys.executable, *sys.orig_argv[1:]])


def pytest_sessionstart():
    if not MLC.exists():
        raise pytest.UsageError(f"{MLC} is missing: run tools/test, or set MLC_BUILD")
    # nohup and a script's `&` ignore these, which programs inherit. They do not inherit a handler.
    for number in (signal.SIGHUP, signal.SIGINT, signal.SIGQUIT):
        if signal.getsignal(number) == signal.SIG_IGN:
            signal.signal(number, lambda *_: None)


def pytest_report_header():
    if commit := slices.COMMIT:
        return (
            f"MLC_TEST_COMMIT={commit}: slice {slices.slice_of(commit)} of the long tests, "
            f"and seeds from {slices.first_seed(commit)}"
        )


@pytest.hookimpl(tryfirst=True)  # before -m leaves any out
def pytest_collection_modifyitems(items):
    if slices.COMMIT:
        slices.select(items)


@pytest.fixture
def work(tmp_path):
    return Workspace(tmp_path)


@pytest.fixture
def cluster(tmp_path):
    with two_hosts(tmp_path) as hosts:
        yield hosts


@pytest.fixture
def out(tmp_path):
    return tmp_path / "run"


@pytest.fixture
def chat(tmp_path, monkeypatch):
    """The tokenizer of a ChatML model, saved as `model` in the current folder, a scratch one."""
    from tokenizing import TEMPLATES, chat_model  # here, since its libraries are slow to load

    monkeypatch.chdir(tmp_path)
    return chat_model("model", TEMPLATES["chatml"])


@pytest.fixture(scope="session")
def shared_work(tmp_path_factory):
    """For what several tests use."""
    return Workspace(tmp_path_factory.mktemp("shared"))


@pytest.fixture(scope="session")
def small(shared_work):
    """small("gpt2") is the same experiment in every test, so that no layout is trained twice."""
    return cache(partial(language_model, shared_work))
