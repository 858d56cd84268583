"""The manual names every JSON key, and every kind and cause of a finding.

Runs miss rare keys, and the source hides those that it puts together, so both are searched.
"""

import json
import re

import pytest
from harness import wait_for
from manual import DOCS, prose_of, source_of
from rig import PLANETRACE, ROOT

# Where a reader would look for each output's keys.
REPORT_PAGES = ("json.md", "findings.md", "reports.md")
SESSION_PAGES = ("sessions.md", "exits.md", "clocks.md")
# The keys of these objects are data, such as line numbers.
MAPS = {"counts", "lines_ns", "system_calls_ns", "gil_holders_ns", "native_ns"}


def assert_named(names, *pages):
    names = set(names)
    assert names
    spans = [span for page in pages for span in re.findall("`([^`\n]+)`", prose_of(DOCS / page))]
    named = {word for span in spans for word in re.findall(r"\w+", span) if " " not in span}
    missing = sorted(names - named)
    assert not missing, f"none of {pages} names {missing}"


def keys_of(value):
    if isinstance(value, list):
        return {key for item in value for key in keys_of(item)}
    if isinstance(value, dict):
        return {*value, *keys_of([item for key, item in value.items() if key not in MAPS])}
    return set()


def without_baseline(key):
    """json.md gives one rule for the keys that --baseline adds."""
    return re.sub(r"_change_ns$", "_ns", key.removeprefix("baseline_"))


def keys_written_by(source):
    return set(re.findall(r'\b(?:Put|PutFlag|List|Values|Objects?|Key)\(\s*"(\w+)"', source))


def function_body(source, name):
    return re.search(rf"^( *)\S.* {name}\(.*?^\1}}", source, re.M | re.S)[0]


def test_the_keys_in_the_source_of_reports():
    source = source_of("client/report/json_format.cc")
    # The page's data is private to its script.
    source = re.sub(
        r"^  void (WritePageTable|WriteHeatMap)\(.*?^  }", "", source, flags=re.M | re.S
    )
    source = re.sub(r"if \(is_page\(\)\) (\{.*?\} else|[^\n]*)", "", source, flags=re.S)
    keys = keys_written_by(source)
    assert {"findings", "own_ns", "grew"} <= keys
    assert_named(keys, *REPORT_PAGES)


def test_the_tables_and_columns_in_the_source_of_reports():
    source = source_of("client/report/*.cc")
    tables = re.findall(r'(?:\.key = |TableOfProcesses\()"(\w+)"', source)
    suffixes = {"Time": "_ns", "TimeChange": "_ns", "TimeParts": "_ns", "ByteRate": "_bytes_per_s"}
    with_unit = re.findall(r'\{"(\w+)", Unit::k(\w+)', source)
    columns = [name + suffixes.get(unit, "") for name, unit in with_unit]
    text_columns = re.findall(r'\{"(\w+)"\}', source_of("client/report/*_view*.cc"))
    assert "faults" in tables and "lasted_ns" in columns and "concerns" in text_columns
    assert_named(tables + columns + text_columns, "json.md")


def test_the_kinds_and_causes_in_the_source_of_findings():
    source = source_of("client/diagnose/**/*.cc", "client/report/change_findings.cc")
    makers = r"\.kind = |Finding \w+\{\s*|(?:FindingAbout|FindingOnJob|Begin|= add)\([^;\"]*"
    kinds = set(re.findall(rf'(?:{makers})"([a-z_]+)"', source))
    # The same set, so that a new way to make a finding cannot hide one from this search for long.
    table = prose_of(DOCS / "findings.md").partition("## ")[0]
    first_cells = "".join(re.findall(r"^\|[^|]*", table, re.M))
    assert kinds == set(re.findall(r"`(\w+)`", first_cells)) - {"kind"}
    causes = re.search(r"NameOf\(RootCause cause\) \{(.*?);", source, re.S)[1]
    assert_named(re.findall(r'"(\w+)"', causes), "findings.md")


def test_the_keys_in_the_source_of_stacks_and_incidents():
    assert_named(keys_written_by(source_of("client/stacks/stack_json.cc")), "stacks.md")
    incident = source_of("client/watch/incident.cc")
    assert_named(re.findall(r'\{"(\w+)", ', incident), "watch.md")
    kinds = re.search(r"NameOf\(IncidentKind kind\) \{(.*?)\}", incident, re.S)[1]
    assert_named(re.findall(r'"(\w+)"', kinds), "watch.md")


def test_the_fields_of_session_json_and_ps():
    fields = re.findall(r"(\w+) = \d+;", source_of("proto/session.proto"))
    assert_named(fields, *SESSION_PAGES)


def test_no_other_command_writes_json():
    """One that begins to needs a test here."""
    commands = (ROOT / "client/commands").glob("*_command.cc")
    with_flag = {path.stem for path in commands if '"--json"' in path.read_text()}
    assert with_flag == {"ps_command", "stacks_command", "watch_command"}


@pytest.mark.unsanitized
def test_the_keys_that_commands_print(rig):
    daemon = rig.daemon("--history", "1min")

    def keys(*arguments):
        result = daemon.client(*arguments)
        assert result.stdout, result.stderr
        return keys_of(json.loads(result.stdout))

    incidents = rig.folder / "incidents"
    _, log = rig.start("watch", [PLANETRACE, "watch", "-o", incidents], daemon.environment)
    wait_for(lambda: "Watching" in log.read_text(), "watch")
    daemon.client("run", "--", DOCS / "examples/launch", "crash", PATH="/usr/bin:/bin")
    wait_for(lambda: any(incidents.glob("*/incident.json")), "the incident")
    session = next(incidents.glob("*/incident.json")).parent
    assert_named(keys_of(json.loads((session / "incident.json").read_text())), "watch.md")

    daemon.job()
    manifest = json.loads((session / "session.json").read_text())
    assert_named(keys_of(manifest) | keys("ps", "--json"), *SESSION_PAGES)
    assert_named(keys("stacks", "--json"), "stacks.md")

    views = re.search(r"ViewNames\(\) \{(.*?);", source_of("client/report/report.cc"), re.S)[1]
    choices = [["--view", view] for view in re.findall(r'"(\w+)"', views)]
    found = keys("why", session, "-f", "json")
    for choice in [*choices, ["--each-step"], ["--fail-if-slower", "5%"]]:
        found |= keys("report", session, "--baseline", session, "--format", "json", *choice)
    operators = ROOT / "tests/data/torch_cpu_train.json.gz"
    found |= keys("report", operators, "--view", "ops", "--format", "json")
    assert {"gate", "mean_gc_ns", "gc_ns", "lines_ns", "total_change_ns", "on"} <= found
    assert_named(map(without_baseline, found), *REPORT_PAGES)
