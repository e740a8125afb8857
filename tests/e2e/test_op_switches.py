"""A forgotten operation must not pass silently through a switch's default."""

import re

from harness import ROOT

FOLDERS = ["ir", "frontend", "plan", "cost", "passes", "search", "codegen", "cli"]
# clang-format puts a switch's cases and its closing brace in the switch's own column.
SWITCH = re.compile(
    r"^( *)switch \([^\n]*\b(?:op|op_class|node_class\(\w+\))\) \{$(.*?)^\1\}",
    re.MULTILINE | re.DOTALL,
)


def test_a_switch_on_an_operation_lists_them_all_or_aborts():
    switches = [
        (path, *match.groups())
        for folder in FOLDERS
        for path in (ROOT / folder).rglob("*.c")
        for match in SWITCH.finditer(path.read_text())
    ]
    silent = [
        path
        for path, indent, body in switches
        if re.search(rf"^{indent}default:(?! unhandled_op\()", body, re.MULTILINE)
    ]
    assert len(switches) > 10 and not silent
