"""The interpreters that the host tracers are tested on, and scripts for them to run."""

import collections
import os
import subprocess
import textwrap

import pytest
from rig import BUILD

DEBIAN = os.environ.get("PLANETRACE_TEST_PYTHON", "/usr/bin/python3")
SUPPORTED = ["debian"] + [
    pytest.param(name, marks=pytest.mark.slow) for name in ("3.10", "3.12", "3.13", "3.14", "3.15")
]
ANSWER_LINES = """
import sys
for line in sys.stdin:
    print("ok", eval(line), flush=True)
"""


def interpreter(name):
    """`name` is a version in deploy/packages/conda.txt, or `debian`."""
    path = BUILD / f"conda/python{name}/bin/python"
    if name != "debian" and not path.exists():
        pytest.skip(f"no Python {name}: install micromamba, then run deploy/setup --slow")
    return DEBIAN if name == "debian" else path


def minor_version(python):
    return int(subprocess.check_output([python, "-Sc", "import sys; print(sys.version_info[1])"]))


def script(rig, text, name="job.py"):
    path = rig.new_path(name)
    path.write_text(textwrap.dedent(text).lstrip("\n"))
    return path


def build_library(rig, name, source):
    library = rig.folder / name
    subprocess.run(["cc", "-shared", "-fPIC", "-xc", "-", "-o", library], input=source, check=True)
    return library


def python_job(daemon, python, text="", **environment):
    """Runs `text`, then evaluates each line that it is given."""
    path = script(daemon.rig, textwrap.dedent(text) + ANSWER_LINES)
    return daemon.job(python, path, first=["None"], **environment)


def function_of(event):
    """`f` for `/a/b.py:3 C.f`, since 3.10 does not know the class. A built-in keeps its mark."""
    if event.name.startswith("<built-in>"):
        return event.name
    return event.name.rpartition(" ")[2].rpartition(".")[2]


def lines_of(session, kind):
    """The host lines with `kind`, such as Python, in their names."""
    lines = session.space.plane("/host:CPU").lines
    return [line for line in lines if line.display_name.endswith(f"({kind})")]


def with_parents(line):
    """Each event of a line, and those that it is inside, outermost first."""
    stack = []
    for event in line.events:
        while stack and (event.start_ps >= stack[-1].end_ps or event.end_ps > stack[-1].end_ps):
            stack.pop()
        yield event, list(stack)
        stack.append(event)


def call_paths(session, root):
    """How often each path of calls from `root` down was taken, like {"root/f": 2}."""
    paths = collections.Counter()
    for line in lines_of(session, "Python"):
        for event, parents in with_parents(line):
            names = [function_of(call) for call in (*parents, event)]
            if root in names:
                paths["/".join(names[names.index(root) :])] += 1
    return paths


def notes_of(session):
    return "; ".join(note for process in session.processes for note in process.get("notes", []))
