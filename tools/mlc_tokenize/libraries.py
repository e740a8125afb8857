"""Finds or installs the libraries. This file and `options` work without them."""

import os
import re
import subprocess
import sys
from importlib import metadata
from pathlib import Path

REQUIREMENTS = Path(__file__).with_name("requirements.txt")


def environment() -> Path:
    """The virtual environment that --install makes."""
    return Path(os.environ.get("XDG_DATA_HOME") or Path.home() / ".local/share") / "mlc" / "venv"


def install() -> int:
    folder = environment()
    print(f"Installing into {folder}", flush=True)
    pip = [str(folder / "bin" / "python"), "-m", "pip", "install", "-r", str(REQUIREMENTS)]
    return subprocess.call([sys.executable, "-m", "venv", str(folder)]) or subprocess.call(pip)


def release(version: str) -> list[int]:
    return [int(number) for number in re.findall(r"\d+", version)]


def missing() -> list[str]:
    """The requirements that this Python lacks, or has in too old a version."""
    lacking = []
    for name, least in re.findall(r"^(\w+)>=([\d.]+)", REQUIREMENTS.read_text(), re.MULTILINE):
        found = next(iter(metadata.distributions(name=name)), None)
        if not found or release(found.version) < release(least):
            lacking.append(f"{name} {least}")
    return lacking


def require() -> None:
    """Returns if this Python has the libraries. Otherwise starts again in the one of --install."""
    if not (lacking := missing()):
        return
    python = environment() / "bin" / "python"
    if python.exists() and Path(sys.prefix).resolve() != environment().resolve():
        os.execv(python, [str(python), *sys.argv])
    sys.exit(
        f"mlc-tokenize: error: it needs {', '.join(lacking)} or later; run: mlc-tokenize --install"
    )
