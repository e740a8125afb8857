"""Runs each file of tests/ir_files, and holds what mlc prints against the file's check lines.

docs/internals/ir.md describes the lines.
"""

import re
import shlex

import pytest

from harness import ROOT, mlc

FILES = sorted((ROOT / "tests" / "ir_files").glob("*.ir"))
DIRECTIVE = re.compile(r"^\s*# (RUN|STATUS|CHECK[A-Z-]*): *(.*?)\s*$", re.MULTILINE)


def pattern(text):
    """Plain text, but for regular expressions in {{double braces}}."""
    parts = re.split(r"\{\{(.*?)\}\}", text)
    return re.compile("".join(f"(?:{p})" if i % 2 else re.escape(p) for i, p in enumerate(parts)))


def first_failure(checks, output):
    """The first check that the output fails, or None."""
    lines = output.splitlines()
    start, banned = 0, []

    def banned_before(end):
        found = (t for t in banned if any(pattern(t).search(line) for line in lines[start:end]))
        return next((f"CHECK-NOT: {text}" for text in found), None)

    for kind, text in checks:
        if kind == "CHECK-NOT":
            banned.append(text)
            continue
        end = {"CHECK": len(lines), "CHECK-NEXT": min(start + 1, len(lines))}[kind]
        match = next((i for i in range(start, end) if pattern(text).search(lines[i])), None)
        if match is None:
            return f"{kind}: {text}"
        if failure := banned_before(match):
            return failure
        start, banned = match + 1, []
    return banned_before(len(lines))


@pytest.mark.sanitized
@pytest.mark.parametrize("path", FILES, ids=lambda path: path.stem)
def test_ir_file(path):
    directives = DIRECTIVE.findall(path.read_text())
    (command,) = [text for kind, text in directives if kind == "RUN"]
    status = int(dict(directives).get("STATUS", 0))
    checks = [(kind, text) for kind, text in directives if kind.startswith("CHECK")]
    program, *arguments = [path if word == "%s" else word for word in shlex.split(command)]
    assert program == "mlc" and checks

    result = mlc(*arguments, status=status)
    output = result.stdout + result.stderr
    failure = first_failure(checks, output)
    assert failure is None, f"{failure}\nfails on:\n{output}"


@pytest.mark.parametrize(
    ("checks", "failure"),
    [
        ("CHECK a, CHECK-NEXT b{{[0-9]}}, CHECK-NOT a, CHECK c.", None),
        ("CHECK b, CHECK a", "CHECK: a"),
        ("CHECK a, CHECK-NEXT c", "CHECK-NEXT: c"),
        ("CHECK a, CHECK-NOT b, CHECK c", "CHECK-NOT: b"),
        ("CHECK a, CHECK-NOT c", "CHECK-NOT: c"),
        ("CHECK b.", "CHECK: b."),
    ],
)
def test_check_lines_can_fail(checks, failure):
    assert first_failure([check.split() for check in checks.split(", ")], "a\nb1\nc.\n") == failure
