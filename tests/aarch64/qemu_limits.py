"""A pytest plugin that skips the tests which qemu-user cannot run, each with its reason."""

import re

import pytest

# Each key is searched for in a test's name.
REASONS = {
    r"with_the_real_cupti": "it loads NVIDIA's library for x86-64",
    r"\[forbid ": "qemu refuses seccomp filters",
    r"\[fork\]|forked_child|and_fork_in_mid_capture|record_sees_a_command|wrong_ends_never_reach": (
        "qemu 7.2 aborts when a child that was forked beside other threads starts one"
    ),
    r"ends_when_its_own_threads_have": "qemu has a thread of its own in the job, which never ends",
    r"do_not_grow_memory": "the process's memory is qemu's",
}


def pytest_collection_modifyitems(items):
    for item in items:
        for pattern, reason in REASONS.items():
            if re.search(pattern, item.name):
                item.add_marker(pytest.mark.skip(reason=reason))
