"""Folders, hosts, damage and interruptions."""

import concurrent.futures
import contextlib
import gzip
import os
import shutil
import signal
import subprocess
import sys
import tempfile
from pathlib import Path

import planetrace.tables
import pytest
from foreign_profiles import JAX_SAMPLE, TORCH_SAMPLE
from harness import wait_for
from planetrace.tables import PartialDataWarning, TablesError
from reports import report
from table_inputs import COMMAND, change_manifest, contents, run, stored


@pytest.fixture
def session(simulated, tmp_path):
    return shutil.copytree(simulated, tmp_path / "session")


@pytest.fixture
def scratch(tmp_path, monkeypatch):
    (folder := tmp_path / "scratch").mkdir()
    monkeypatch.setenv("TMPDIR", str(folder))
    return folder


def decoders(folder):
    """The pids of the programs that read something under it."""
    found = []
    for path in Path("/proc").glob("[0-9]*/cmdline"):
        with contextlib.suppress(OSError):
            words = path.read_bytes().split(b"\0")
            if words[1:2] == [b"tables"] and any(bytes(folder) in word for word in words):
                found.append(int(path.parent.name))
    return found


def test_hosts_converted_apart_give_the_files_of_the_whole(session, tmp_path):
    def rename(manifest):
        manifest["hosts"][0]["name"], manifest["hosts"][1]["name"] = "../a b", "../a/b"

    change_manifest(session, rename)
    hosts = run(session, "--list-hosts").stdout.splitlines()
    assert hosts == planetrace.tables.hosts(session) and hosts[:2] == ["../a b", "../a/b"]
    planetrace.tables.write(session, tmp_path / "whole")

    def convert(index):
        (own := Path(tempfile.mkdtemp(dir=tmp_path)) / "session").mkdir()
        for name in ("session.json", f"host-{index}.chunks"):
            shutil.copy(session / name, own)
        return planetrace.tables.write(own, tmp_path / "apart", hosts=hosts[index])

    with concurrent.futures.ThreadPoolExecutor() as pool:
        assert not any(pool.map(convert, [0, *range(len(hosts))]))
    assert contents(tmp_path / "apart") == contents(tmp_path / "whole")
    assert set(stored(tmp_path / "apart", "events")["host"].to_pylist()) == set(hosts)
    with pytest.raises(TablesError, match="has no host 'nobody'"):
        planetrace.tables.read(session, hosts="nobody")


def test_a_folder_is_never_overwritten_or_mixed(session, tmp_path):
    host = planetrace.tables.hosts(session)[0]
    planetrace.tables.write(JAX_SAMPLE, tmp_path / "jax")
    planetrace.tables.write(session, tmp_path / "one", hosts=host)
    before = contents(tmp_path)
    result = run(JAX_SAMPLE, "-o", tmp_path / "jax")
    assert result.returncode == 1 and "never overwritten" in result.stderr
    for taken in (tmp_path / "jax", session):
        with pytest.raises(TablesError, match="something other than the tables of this input"):
            planetrace.tables.write(session, taken, hosts=host)
    assert contents(tmp_path) == before

    before = contents(tmp_path / "one")
    os.truncate(session / "host-0.chunks", 100)
    with pytest.raises(TablesError, match="never overwritten"):
        planetrace.tables.write(session, tmp_path / "one", hosts=host)
    assert contents(tmp_path / "one") == before


@pytest.mark.parametrize("closed", [None, "", "session", "session/host-1.chunks"])
def test_the_output_is_no_more_public_than_the_input(simulated, closed):
    umask = os.umask(0o022)
    with tempfile.TemporaryDirectory(dir="/tmp") as name:  # pytest's own folders are private.
        folder = Path(name)
        shutil.copytree(simulated, folder / "session")
        subprocess.run(["chmod", "-R", "a+rX", folder], check=True)
        if closed is not None:
            (folder / closed).chmod(0o700)
        planetrace.tables.write(folder / "session", folder / "tables")
        os.umask(umask)
        modes = {path.stat().st_mode & 0o777 for path in folder.glob("tables/**/*")}
    assert modes == ({0o755, 0o644} if closed is None else {0o700, 0o600})


def test_damage_is_told_and_costs_only_what_it_touches(rig, session, tmp_path):
    stream = bytearray((session / "host-0.chunks").read_bytes())
    stream[100:108] = b"damaged!"  # Inside the first chunk, where only decoding finds it.
    (session / "host-0.chunks").write_bytes(stream)
    tables = planetrace.tables.read(session)
    assert tables.missing == []
    with pytest.warns(PartialDataWarning, match="host-0.chunks"):
        processes = tables["processes"].read_all().to_pylist()
    (hit,) = [row for row in processes if row["status"] != "complete"]
    assert hit["status"] == "partial" and "missing from the session" in hit["reason"]

    def lose(manifest):
        manifest["hosts"][1]["processes"][0].update(status="partial", reason="full", dropped=5)
        manifest["hosts"].append({"name": "dead", "status": "failed", "reason": "no answer"})

    change_manifest(session, lose)
    with pytest.warns(PartialDataWarning, match="partial: full; dead: failed: no answer"):
        planetrace.tables.read(session)
    result = run(session, "-o", tmp_path / "tables")
    assert result.returncode == 3
    report(rig, session, exit_code=3)
    assert set(result.stderr.splitlines()) == set(rig.client("report", session).stderr.splitlines())
    rows = stored(tmp_path / "tables", "processes").to_pylist()
    assert [(r["status"], r["reason"]) for r in rows if r["dropped"] == 5] == [("partial", "full")]
    assert (rows[-1]["host"], rows[-1]["pid"], rows[-1]["reason"]) == ("dead", None, "no answer")


def test_bad_input_and_bad_usage_say_why_and_write_nothing(rig, tmp_path):
    (junk := tmp_path / "junk.json").write_text("junk")
    result = run(junk, "-o", tmp_path / "new/tables")
    assert (result.returncode, result.stderr) == (1, rig.client("report", junk).stderr)
    assert run(JAX_SAMPLE, "-o", tmp_path / "new", "--jobs", "0").returncode == 2
    assert not (tmp_path / "new").exists()
    with pytest.raises(TablesError, match="absent"):
        planetrace.tables.read(tmp_path / "absent")
    result = rig.client("tables", JAX_SAMPLE)
    assert result.returncode == 2 and "python -m planetrace.tables" in result.stderr


def test_an_input_may_be_a_pipe(tmp_path):
    trace = gzip.decompress(TORCH_SAMPLE.read_bytes()).decode()
    assert run("/dev/stdin", "-o", tmp_path / "tables", input=trace).returncode == 0
    expected = planetrace.tables.read(TORCH_SAMPLE)["events"].read_all()["name"]
    assert stored(tmp_path / "tables", "events")["name"] == expected


def test_only_the_tables_need_pyarrow():
    bare = [sys.executable, "-S"]  # Without site-packages.
    subprocess.run([*bare, "-c", "import planetrace"], check=True)
    result = subprocess.run([*bare, *COMMAND[1:]], capture_output=True, text=True)
    assert result.returncode == 1 and result.stderr.startswith("planetrace.tables needs pyarrow")


def test_an_abandoned_reader_leaves_nothing(tmp_path, scratch):
    trace = shutil.copy(TORCH_SAMPLE, tmp_path)
    reader = planetrace.tables.read(trace)["events"]
    reader.read_next_batch()
    assert len(decoders(tmp_path)) == 2 and os.listdir(scratch)
    del reader
    assert not decoders(tmp_path) and not os.listdir(scratch)

    with planetrace.tables.read(trace) as tables:
        reader = tables["events"]
        reader.read_next_batch()
    assert not decoders(tmp_path) and not os.listdir(scratch)
    with pytest.raises(TablesError, match="closed"):
        reader.read_all()


def test_a_decoder_that_dies_is_an_error_and_not_a_short_table(session):
    reader = planetrace.tables.read(session)["events"]
    reader.read_next_batch()
    (decoder,) = decoders(session)
    os.kill(decoder, signal.SIGKILL)
    with pytest.raises(TablesError, match="killed by signal 9"):
        reader.read_all()


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM, signal.SIGKILL])
def test_an_interrupted_conversion_leaves_no_table(rig, long_session, tmp_path, scratch, number):
    output = tmp_path / "new/tables"
    # Naming its manifest makes the program keep a copy of the session, as of an import.
    command = [*COMMAND, long_session / "session.json", "-o", output]
    process, log = rig.start("tables", command, preexec_fn=lambda: signal.signal(2, signal.SIG_DFL))
    wait_for(lambda: any(output.glob(".draft-*/*")), "a draft")
    assert os.listdir(scratch)
    process.send_signal(number)
    assert (process.wait(), log.read_text()) == (-number, "")
    if number == signal.SIGKILL:
        wait_for(
            lambda: not decoders(long_session) and not decoders(scratch), "the decoders to end"
        )
        assert not any(output.rglob("*.parquet"))
    else:
        assert not (tmp_path / "new").exists()
    assert not decoders(long_session) and not os.listdir(scratch)
