"""The daemon's decoder of CPython's line tables."""

import ctypes
import random
import subprocess

import pytest
from probed_stacks import PROBE

pytestmark = pytest.mark.unsanitized


COMPARE_LINES = """
import argparse, ast, asyncio.base_events, ctypes, sys, types

def codes(code):
    yield code
    for constant in code.co_consts:
        if isinstance(constant, types.CodeType):
            yield from codes(constant)

sources = [open(module.__file__).read() for module in (argparse, ast, asyncio.base_events)]
far = "\\n" * 5000
sources.append(f"def f(a):\\n for _ in a:{far}  g(a,{far}a){far} return [{'a + 1,' * 400}]")
probe_lines, compared = ctypes.CDLL(sys.argv[1]).probe_lines, 0
for code in (code for source in sources for code in codes(compile(source, "", "exec"))):
    lines, table = (ctypes.c_int * (len(code.co_code) // 2))(), code.co_linetable
    size = ctypes.c_size_t(len(table))
    probe_lines(sys.version_info[1], code.co_firstlineno, table, size, lines, len(lines))
    shown = code.co_firstlineno
    for start, end, line in code.co_lines():
        shown = line or shown  # An instruction with no line is shown on the one before.
        assert set(lines[start // 2 : end // 2]) <= {shown}, (code, start, line)
        compared += 1
print(compared)
"""


def test_line_tables_are_decoded_as_the_interpreter_decodes_them(python):
    assert int(subprocess.check_output([python, "-c", COMPARE_LINES, PROBE])) > 3000


@pytest.mark.parametrize("minor", [10, 11])
def test_a_line_table_that_is_cut_short_gives_the_same_lines_or_none(minor):
    def lines_of(table):
        lines = (ctypes.c_int * 400)()
        size = ctypes.c_size_t(len(table))
        ctypes.CDLL(PROBE).probe_lines(minor, 7, table, size, lines, len(lines))
        return [line for line in lines if line != 0]

    choices = random.Random(1)
    for _ in range(300):
        table = choices.randbytes(choices.randrange(60))
        whole, cut = lines_of(table), lines_of(table[: choices.randrange(60)])
        # The last entry, of up to 8 instructions, may have lost a part of its line's change.
        sure = max(0, len(cut) - 8)
        assert all(line > 0 for line in whole) and cut[:sure] == whole[:sure]
