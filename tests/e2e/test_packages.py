"""Each way of installing gives an mlc that an ordinary user can compile and train with."""

import json
import os
import re
import shutil
import tempfile
from pathlib import Path

import pytest

from harness import BUILD, ROOT, mlc, run

NOBODY = ["setpriv", "--reuid=65534", "--regid=65534", "--clear-groups"]


@pytest.fixture(scope="module")
def packages(tmp_path_factory):
    folder = tmp_path_factory.mktemp("packages")
    config = BUILD / "CPackConfig.cmake"
    run("sh", "-c", 'umask 077 && cpack --config "$0" -B "$1"', config, folder)
    return {path.suffix: path for path in folder.glob("mlc*")}


@pytest.fixture
def place():
    """A folder that other users can enter, as pytest's own are not, with a home for one."""
    with tempfile.TemporaryDirectory(prefix="mlc-test-") as name:
        folder = Path(name)
        folder.chmod(0o755)
        (folder / "home").mkdir()
        if os.geteuid() == 0:
            os.chown(folder / "home", 65534, 65534)
        yield folder


def as_user(place, prefix, *command):
    environment = [f"HOME={place / 'home'}", f"PATH={prefix}/bin:/usr/bin:/bin"]
    user = NOBODY if os.geteuid() == 0 else []
    return run(*user, "env", "-i", *environment, *command, cwd=place / "home")


def check_installation(place, prefix, remove):
    """Compiles and trains. The trainer then goes on, elsewhere, after `remove` took mlc away."""
    assert as_user(place, prefix, "mlc", "--version").stdout == mlc("--version").stdout
    as_user(place, prefix, "cp", prefix / "share/mlc/examples/gpt.dsl", ".")
    data = ["--data", "gpt.dsl", "--device", "cpu"]
    small = ["-D", "layers=1", "-D", "embed=16", "-D", "batch=2", "--dp", 2]
    as_user(place, prefix, "mlc", "run", "gpt.dsl", *small, "--", *data, "--steps", 1)

    remove()
    assert not (prefix / "bin" / "mlc").exists() and not (prefix / "lib" / "mlc").exists()
    as_user(place, prefix, "mv", "out/gpt", "moved trainer")
    as_user(place, prefix, "moved trainer/train", *data, "--steps", 2)
    log = place / "home" / "runs" / "gpt" / "metrics.jsonl"
    assert log.stat().st_uid != 0
    assert [json.loads(line)["step"] for line in log.read_text().splitlines()] == [1, 2]


def test_the_unpacked_deb_trains(packages, place):
    run("dpkg-deb", "--extract", packages[".deb"], place / "root")
    check_installation(place, place / "root" / "usr", lambda: shutil.rmtree(place / "root"))


def test_the_deb_depends_on_what_a_trainer_needs(packages):
    depends = run("dpkg-deb", "--field", packages[".deb"], "Depends").stdout
    for name in ("gcc", "libc6-dev", "openmpi-bin", r"libopenmpi\d", "libgomp1"):
        assert re.search(rf"(^|, ){name}", depends), depends


def test_the_tarball_holds_what_the_deb_does_and_all_can_read_it(packages):
    def files(*command):
        lines = [line.split() for line in run(*command).stdout.splitlines()]
        assert [line for line in lines if not re.fullmatch(r".rw.r-.r-.", line[0])] == []
        return {re.sub(r"^(\./usr|mlc-[^/]*)/", "", w[5]) for w in lines if w[0][0] == "-"}

    in_tarball = files("tar", "--list", "--verbose", "--file", packages[".gz"])
    assert in_tarball == files("dpkg-deb", "--contents", packages[".deb"])
    assert {"bin/mlc", "lib/mlc/libmlc_cuda.so", "share/man/man1/mlc.1"} <= in_tarball


@pytest.mark.long(seconds=20)
def test_the_installed_deb_trains(packages, place):
    """Needs root. It installs the package on this system, and removes it again."""
    assert not Path("/usr/bin/mlc").exists(), "this test would replace the mlc that is installed"
    try:
        run("dpkg", "--install", packages[".deb"])
        assert as_user(place, "/usr", "zsh", "-fc", "print $^fpath/_mlc(N)").stdout.strip()
        vim = ["vim", "-es", "-u", "/etc/vim/vimrc", "+filetype on", "+edit m.dsl"]
        as_user(place, "/usr", *vim, "+if &filetype != 'mlc' | cquit | endif", "+quit")
        check_installation(place, Path("/usr"), lambda: run("dpkg", "--purge", "mlc"))
    finally:
        run("dpkg", "--purge", "mlc")


@pytest.mark.long(seconds=70)
def test_a_build_from_a_git_url_trains(place):
    """Runs the commands of the docs, and the quick start, on the last commit."""
    page = (ROOT / "docs" / "install.md").read_text()
    commands = re.search(r"```sh\n(git clone.*?)```", page, re.DOTALL)[1]
    commands = commands.replace("URL", ROOT.as_uri()).replace("~/.local", str(place / "local"))
    run("sh", "-ec", commands, cwd=place, timeout=1800)
    run("env", "-u", "MLC_BUILD", place / "mlc" / "tools" / "quickstart", "--steps", 2)
    shutil.rmtree(place / "mlc")
    check_installation(place, place / "local", lambda: shutil.rmtree(place / "local"))
