"""What the build promises of the code's shape."""

import json
import shlex
import subprocess

import pytest
from rig import AGENT, BUILD


def can_include(target, header):
    entries = json.loads((BUILD / "compile_commands.json").read_text())
    entry = next(entry for entry in entries if f"/{target}.dir/" in entry["command"])
    words = shlex.split(entry["command"])
    command = [*words[: words.index("-o")], "-fsyntax-only", "-xc++", "-"]
    source = f'#if !__has_include("{header}")\n#error\n#endif\n'
    result = subprocess.run(
        command, input=source, text=True, capture_output=True, cwd=entry["directory"]
    )
    return result.returncode == 0


@pytest.mark.parametrize(
    ("target", "allowed", "forbidden"),
    [
        ("client_commands", "client/report/report.h", "server/log.h"),
        ("client_capture", "client/transport/host_link.h", "proto/profiler.grpc.pb.h"),
        ("client_scan", "proto/analysis/process_analysis.h", "client/diagnose/findings.h"),
        ("proto_analysis", "proto/xplane/chunk.h", "client/session/session.h"),
        ("server_daemon", "server/rpc/access.h", "proto/profiler.grpc.pb.h"),
        ("server_rpc", "proto/profiler.grpc.pb.h", "client/session/session.h"),
        ("server_recording", "server/convert/slice.h", "server/capture/spool.h"),
        ("agent_objects", "tracer/abi/records.h", "proto/base/contract.h"),
    ],
)
def test_a_target_sees_its_own_layers_alone(target, allowed, forbidden):
    assert can_include(target, allowed)
    assert not can_include(target, forbidden)


@pytest.mark.unsanitized
def test_the_agent_fills_no_table_when_it_is_loaded():
    """That would take memory in every process that inherits it. Such a table needs constinit."""
    symbols = subprocess.check_output(["nm", AGENT], text=True)
    assert "planetrace_begin" in symbols and "_GLOBAL__sub_I" not in symbols
