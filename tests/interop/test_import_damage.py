"""A profile that is cut, damaged or not quite JSON gives what it holds, and says what is lost."""

import gzip
import json

import pytest
import xspace_reader
from foreign_profiles import (
    BASE_NS,
    JAX_SAMPLE,
    TORCH_SAMPLE,
    export,
    kernel,
    merge,
    span,
    xspace_class,
)

T = 1_700_000_000_000_000
BEFORE, AFTER = (json.dumps(span("cpu_op", name, T, 5)) for name in ("before", "after"))


def read(rig, content, exit_code):
    """The process, its host's notes, and the events of a file with that content."""
    path = rig.new_path("trace.json")
    path.write_bytes(content if isinstance(content, bytes) else content.encode())
    result, hosts = merge(rig, path)
    assert result.returncode == exit_code, result.stderr
    space = xspace_reader.load(export(rig, "xspace", path, exit_code=exit_code))
    return hosts[0]["processes"][0], hosts[0]["notes"], {e.name: e for e in space.events()}


def among_others(*events):
    return '{"traceEvents": [' + ",\n".join([BEFORE, *events, AFTER]) + "]}"


def test_faults_of_kinetos_format_strings_lose_nothing(rig):
    place = f'"pid": 41, "tid": 41, "ts": {T}, "dur": 2'
    process, notes, events = read(
        rig,
        among_others(
            '{"ph": "X", "cat": "python_function", "name": "{"a": "b", "c": 1}(1): f", '
            + place
            + "}",
            r'{"ph": "X", "cat": "python_function", "name": "nn\modules\rnn.py(2): g", '
            + place
            + "}",
            r'{"ph": "X", "cat": "python_function", "name": "nn\functional.py(3): h", '
            + place
            + "}",
            '{"ph": "X", "cat": "kernel", "name": "k", "pid": 0, "tid": 7, "ts": ' + f"{T},5"
            ', "dur": 1,25, "args": {, "warps": 2,500000, "none": , "speed": inf, "word": N/A,'
            ' "twice": ""[0, 1]"", "path": "C:\\dir", "device": 3 "stream": 9}}',
        ),
        exit_code=0,
    )
    frames = {'{"a": "b", "c": 1}:1 f', r"nn\modules\rnn.py:2 g", r"nn\functional.py:3 h"}
    assert set(events) == {"before", "after", "k", *frames}
    assert (process["dropped"], notes) == ("0", [])
    assert (events["k"].start_ps, events["k"].duration_ps) == (500_000, 1_250_000)
    stats = {key: value for key, value in events["k"].stats.items() if key != "kernel_details"}
    assert stats == dict(warps=2.5, speed="inf", word="N/A", twice="[0, 1]", path="C:\\dir")


def test_broken_argument_costs_only_itself(rig):
    broken = json.dumps(kernel("k", T + 2, 1, 1, dims="DIMS")).replace('"DIMS"', "[[1, 2], [3")
    launch = json.dumps(span("cuda_runtime", "launch", T + 1, 1, correlation=1))
    process, notes, events = read(rig, among_others(launch, broken), exit_code=0)
    assert "dims" not in events["k"].stats and events["k"].stats["level 0"] == "before"
    assert process["counts"] == {"events with unreadable arguments": "1"}
    assert notes == ["arguments that are not valid JSON are left out of 1 event"]


BROKEN_EVENTS = {
    "no number": '{"ph": "X", "name": "x", "pid": 41, "tid": 41, "ts": 17x0, "dur": 2}',
    "no duration": f'{{"ph": "X", "name": "x", "pid": 41, "tid": 41, "ts": {T}, "dur": "long"}}',
    "NaN": '{"ph": "X", "name": "x", "pid": 41, "tid": 41, "ts": NaN, "dur": 2}',
    "no phase": f'{{"name": "x", "pid": 41, "tid": 41, "ts": {T}, "dur": 2}}',
    "half": f'{{"ph": "X", "name": "x", "pid": 41, "tid": 41, "ts": {T}, "dur": 2',
    "open string": '{"ph": "X", "name": "x',
    "no object": "null",
    "log line": "WARNING: [buffer full] {0}",
    "hole": '{"ph": "X", "name": "x' + "\0" * 512 + f'y", "ts": {T}, "dur": 2}}',
    "another year": json.dumps(span("cpu_op", "x", T // 2, 2)),
}


@pytest.mark.parametrize("kind", BROKEN_EVENTS)
def test_broken_event_costs_only_itself_even_if_it_comes_first(rig, kind):
    broken = BROKEN_EVENTS[kind]
    text = '{"traceEvents": [' + ", ".join([broken, BEFORE, broken, AFTER, AFTER]) + "]}"
    process, _, events = read(rig, text, exit_code=3)
    assert (set(events), process["events"], process["dropped"]) == ({"before", "after"}, "3", "2")


@pytest.mark.slow
def test_event_past_the_size_limit_costs_only_itself(rig):
    text = among_others('{"ph": "X", "name": "' + "x" * (33 << 20) + '"}')
    path = rig.folder / "large.json.gz"
    path.write_bytes(gzip.compress(text.encode(), 1))
    result, hosts = merge(rig, path)
    assert result.returncode == 3 and "past the limit of 32 MiB" in result.stderr
    assert (hosts[0]["processes"][0]["events"], hosts[0]["processes"][0]["dropped"]) == ("2", "1")


def test_broken_metadata_hides_neither_events_nor_later_keys(rig):
    text = (
        '{"note": a "b" c, "deviceProperties": [{"id": 0, "name": "a"b"}], '
        f'"traceEvents": [{BEFORE}], "INFO": ["skipped "stream": 7]"], "distributedInfo": '
        '{"rank": 5, "world_size": 8, "pg_config": [{"pg_desc": , "ranks": ""[0, 1]""}]},'
        '"traceName": "C:\\logs\\a.json" }'
    )
    process, notes, events = read(rig, text, exit_code=0)
    assert (set(events), process["rank"], process["world_size"]) == ({"before"}, 5, 8)
    assert "metadata is not valid JSON" in notes[0]


WHOLE_FORMS = {
    "open array": f"[\n{BEFORE},\n{AFTER},\n",
    "open array with no comma": f"[{BEFORE},{AFTER}",
    "lines": f"{BEFORE}\r\n{AFTER}\r\n",
    "array opened twice": f"[{BEFORE},\n[{AFTER},",
    "keys after events": among_others()[:-1]
    + ', "stackFrames": {"1": {"name": "f"}}, "samples": []}',
    "zeros after the end": among_others() + "\0" * 100,
    "gzip members": b"".join(gzip.compress(c.encode()) for c in among_others().partition("after")),
}


@pytest.mark.parametrize("form", WHOLE_FORMS)
def test_form_that_the_format_allows_is_complete(rig, form):
    process, notes, events = read(rig, WHOLE_FORMS[form], exit_code=0)
    assert (set(events), process["dropped"], notes) == ({"before", "after"}, "0", [])


@pytest.mark.parametrize("packed", [False, True], ids=["plain", "gzip"])
def test_cut_pytorch_trace_gives_its_first_events(rig, packed):
    text = gzip.decompress(TORCH_SAMPLE.read_bytes())
    durations = [e.get("dur", 0) for e in json.loads(text)["traceEvents"] if e["ph"] in "Xi"]
    content = gzip.compress(text) if packed else text
    path = rig.folder / "cut.json"
    path.write_bytes(content[: len(content) // 3])
    space = xspace_reader.load(export(rig, "xspace", path, exit_code=3))
    got = sorted(event.duration_ps for event in space.events())
    assert len(got) > len(durations) // 5 and "cut short" in space.warnings[0]
    assert got == sorted(round(us * 1e6) for us in durations[: len(got)])


def test_cut_trace_borrows_the_base_time_and_the_job_that_it_lost(rig):
    for rank in range(2):
        trace = {"traceEvents": [span("cpu_op", f"op{rank}", 100 + 7 * rank, 50)]}
        trace.update(baseTimeNanoseconds=BASE_NS, distributedInfo=dict(rank=rank, world_size=2))
        text = json.dumps(trace)
        (rig.folder / f"{rank}.json").write_text(text[: text.index("]") + 9] if rank else text)
    inputs = [rig.folder / "0.json", rig.folder / "1.json"]
    space = xspace_reader.load(export(rig, "xspace", *inputs, exit_code=3))
    assert space.events("op1")[0].start_ps - space.events("op0")[0].start_ps == 7e6
    assert len({host["processes"][0]["job"] for host in merge(rig, *inputs)[1]}) == 1


@pytest.mark.parametrize("damage", ["cut", "zeros", "gzip"])
def test_damaged_xspace_gives_its_first_events(rig, damage):
    whole = JAX_SAMPLE.read_bytes()
    kept = whole[:-60_000]
    forms = dict(cut=kept, zeros=kept + bytes(60_000), gzip=gzip.compress(whole)[:-4000])
    path = rig.folder / "damaged.xplane.pb"
    path.write_bytes(forms[damage])
    space = xspace_reader.load(export(rig, "xspace", path, exit_code=3))
    durations = {event.duration_ps for event in xspace_reader.load(JAX_SAMPLE).events()}
    got = [event.duration_ps for event in space.events()]
    assert len(got) > 100 and set(got) <= durations
    assert str(path) in space.warnings[0]


@pytest.mark.parametrize(("tail", "exit_code"), [(b"", 0), (b"\x0a\x7f", 3)])
def test_invalid_utf8_in_an_xspace_is_repaired_and_loses_nothing(rig, tail, exit_code):
    space = xspace_class()()
    plane = space.planes.add(name="/host:CPU")
    plane.event_metadata[1].name = "op~~"
    plane.stat_metadata[1].name = "key~~"
    plane.stats.add(metadata_id=1, str_value="plane~~")
    line = plane.lines.add(name="thread~~", timestamp_ns=BASE_NS)
    line.events.add(metadata_id=1, duration_ps=5).stats.add(metadata_id=1, str_value="value~~")
    path = rig.folder / "names.xplane.pb"
    # The tail is a plane that is cut short, so that the rest has to be salvaged.
    path.write_bytes(space.SerializeToString().replace(b"~~", b"\xff!") + tail)
    exported = export(rig, "xspace", path, exit_code=exit_code)
    (event,) = xspace_reader.load(exported).events()
    assert (event.name, event.stats) == ("op\ufffd!", {"key\ufffd!": "value\ufffd!"})
    content = exported.read_bytes()
    assert [content.count(f"{name}\ufffd!".encode()) for name in ("plane", "thread")] == [1, 1]
