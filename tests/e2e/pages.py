"""Runs the code blocks of a page of the docs, as a reader would."""

import os
import re
import sys
from pathlib import Path

from harness import BUILD, OFFLINE, run

TOOLS = {"PATH": f"{BUILD / 'bin'}:{Path(sys.executable).parent}:{os.environ['PATH']}"}
INTERPRETERS = {"sh": ["bash", "-eo", "pipefail"], "python": ["python"]}


def code_blocks(text):
    """The language and the code of each block that can be run."""
    return re.findall(r"^```(sh|python)\n(.*?)^```", text, re.DOTALL | re.MULTILINE)


def run_blocks(blocks, folder):
    """Returns what each printed. Any command that fails is an error."""
    outputs = []
    for language, code in blocks:
        network = [] if code.startswith("hf download") else [OFFLINE]
        words = [*network, *INTERPRETERS[language], "-c", code]
        result = run(*words, cwd=folder, env=TOOLS, timeout=1800)
        print(result.stdout)
        outputs.append(result.stdout)
    return outputs
