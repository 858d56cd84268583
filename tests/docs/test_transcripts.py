"""Runs the commands of the tutorial and the guides, and holds their output against the page's.

Each line of the page must come, in order. Figures, folders and line breaks may differ, and a busy
machine may add lines, such as a note on a process that began late.
"""

import os
import re
import signal
import subprocess
import tempfile

import pytest
from manual import DOCS, FENCED_BLOCK
from rig import BUILD

# Numbers that say who or where are no figures, and must be the page's.
NAMED_NUMBER = r"(?:[Rr]anks? |line |\.py:|node-|all_reduce |world-of-|on )\d[-\d]*(?:, \d[-\d]*)*"
FIGURE = r"\d(?:[\d,.]*\d)?(?:%| (?:ns|us|ms|s|min|B|[KMG]iB)\b)?"
PART = re.compile(
    rf"(?P<library>/usr/\S+|threading\.py:\d+)|(?P<folder>/src\S*/)|(?P<gap>\s*\.\.\.\s*)"
    rf"|{NAMED_NUMBER}|(?P<figure>~?{FIGURE})|(?P<space>\s+)|."
)
PATTERNS = {"library": r"\S+", "folder": r"\S*/", "gap": r".*?", "figure": f"~?{FIGURE}"}
END = "<the command exited with>"
DAEMON = """
planetraced --name node-0 --history 5min 2>daemon.log &
until grep -qs msg=ready daemon.log; do sleep 0.1; done
"""


def pattern_of(line):
    return "".join(
        PATTERNS.get(part.lastgroup) or r"\s+".join(map(re.escape, re.split(r"\s+", part[0])))
        for part in PART.finditer(line.strip())
    )


def first_missing(lines, output):
    position = 0
    for line in lines:
        found = re.compile(pattern_of(line)).search(output, position)
        if not found:
            return line
        position = found.end()
    return None


def transcript_of(page):
    """Each command, with the lines that the page shows for it."""
    blocks = [text for kind, text in FENCED_BLOCK.findall(page.read_text()) if kind == "console"]
    _, *entries = re.split(r"^\$ ", "".join(blocks), flags=re.M)
    return [(command, lines) for command, *lines in map(str.splitlines, entries)]


def run_in_one_shell(setup, commands, folder):
    """Each command's output and exit code."""
    script = setup + "".join(f'\n{command}\necho "{END} $?"' for command in commands)
    log = folder / "transcript.log"
    with tempfile.TemporaryDirectory(prefix="pt-") as runtime_dir, open(log, "w") as file:
        path = f"{BUILD}/bin:{DOCS}/examples:/usr/bin:/bin"
        environment = {**os.environ, "PATH": path, "PLANETRACE_RUNTIME_DIR": runtime_dir}
        options = {"cwd": folder, "stdout": file, "stderr": file, "start_new_session": True}
        # The shell outlives its script, so that its process group is still ours to kill.
        shell = subprocess.Popen(
            ["bash", "-c", script + "\nkill -STOP $$"], env=environment, **options
        )
        try:
            os.waitid(os.P_PID, shell.pid, os.WSTOPPED | os.WEXITED | os.WNOWAIT)
        finally:
            os.killpg(shell.pid, signal.SIGKILL)
            shell.wait()
    return re.findall(rf"(.*?){END} (\d+)\n", log.read_text(), re.S)


def until_step(fault, step):
    job = f"planetrace run -- launch {fault} 2>job.log &"
    return f"{DAEMON}{job}\nuntil grep -qs 'step {step}' job.log; do sleep 0.1; done\n"


@pytest.mark.unsanitized
@pytest.mark.parametrize(
    ("page", "setup"),
    [
        pytest.param("tutorial.md", "", id="tutorial"),
        pytest.param("slow.md", until_step("slow", 20), id="slow", marks=pytest.mark.slow),
        pytest.param(
            "hanging.md", until_step("hang", 20) + "sleep 6", id="hanging", marks=pytest.mark.slow
        ),
        pytest.param(
            "died.md", until_step("crash", 20) + "wait %2", id="died", marks=pytest.mark.slow
        ),
    ],
)
def test_the_page_shows_what_its_commands_print(page, setup, tmp_path):
    transcript = transcript_of(DOCS / page)
    assert transcript
    results = run_in_one_shell(setup, [command for command, _ in transcript], tmp_path)
    for (command, lines), (output, exit_code) in zip(transcript, results, strict=True):
        assert exit_code == "0", f"$ {command}\n{output}"
        missing = first_missing(lines, output)
        assert missing is None, f"$ {command}\n{output}\nlacks: {missing}"


def test_only_figures_folders_and_line_breaks_may_differ():
    lines = ["Rank 2 took 1.5 s in /src/docs/train.py:35,", "...", "and ranks 0-1, 3 wait"]
    output = "Rank 2 took 900 ms in\n  /home/train.py:35, then\nand ranks 0-1, 3 wait"
    assert first_missing(lines, output) is None
    for old, new in [("Rank 2", "Rank 1"), (":35", ":36"), ("1, 3", "1, 2"), ("took", "spent")]:
        assert first_missing(lines, output.replace(old, new))
    assert first_missing(lines[::-1], output)
