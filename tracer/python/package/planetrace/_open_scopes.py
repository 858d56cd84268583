"""Pairs each exit with its own entry, and keeps scopes that overlap from cutting each other short.

A thread's scopes must nest. Code that can be suspended overlaps whatever runs meanwhile, so there a
range is recorded, which need not nest. That cannot always be seen in advance, as with greenlets or
an ExitStack, so a scope also becomes a range when the one around it ends first.
"""

from __future__ import annotations

import sys
from _thread import get_native_id
from collections.abc import Mapping
from types import FrameType
from typing import SupportsIndex

from planetrace import _agent

# inspect.CO_GENERATOR, CO_COROUTINE and CO_ASYNC_GENERATOR; inspect takes long to import.
_CAN_BE_SUSPENDED = 0x20 | 0x80 | 0x200

# Each thread's open scopes, outermost first. gevent would make a threading.local one a greenlet.
_stacks: dict[int, list[OpenScope]] = {}


class OpenScope:
    __slots__ = ("frame", "handle", "is_range", "task", "thread")

    def __init__(self, caller: FrameType) -> None:
        self.thread = get_native_id()
        # A `with` exits in the frame that entered. Code that calls __enter__ itself may exit
        # anywhere, most likely in the same task. Only ids are kept, so that nothing lives longer.
        self.frame = id(caller)
        self.task = _current_task() if "__enter__" in caller.f_code.co_names else None
        self.is_range = bool(caller.f_code.co_flags & _CAN_BE_SUSPENDED)
        self.handle = 0


def _current_task() -> tuple[int, int, int]:
    asyncio, greenlet = sys.modules.get("asyncio"), sys.modules.get("greenlet")
    try:
        task = asyncio and asyncio.current_task()
    except (AttributeError, RuntimeError):  # It is still being imported, or no loop runs here.
        task = None
    getcurrent = getattr(greenlet, "getcurrent", None)
    return get_native_id(), id(task), id(getcurrent and getcurrent())


def begin(
    caller: FrameType, level: int, name: str, args: Mapping[str, object], step: SupportsIndex | None
) -> OpenScope:
    scope = OpenScope(caller)
    scope.handle = _agent.begin(scope.is_range, level, name, args, step)
    if not scope.is_range:
        _stacks.setdefault(scope.thread, []).append(scope)
    return scope


def _find_exited(caller: FrameType, scopes: list[OpenScope]) -> OpenScope | None:
    """None for a block that was entered while no capture ran."""
    newest_first = scopes[::-1]
    for scope in newest_first:
        if scope.task is None and scope.frame == id(caller):
            return scope
    by_hand = [scope for scope in newest_first if scope.task is not None]
    if not by_hand:
        return None
    task = _current_task()
    return next((scope for scope in by_hand if scope.task == task), by_hand[0])


def end(caller: FrameType, scopes: list[OpenScope]) -> None:
    """Ends the one of `scopes` that `caller` is leaving, and takes it off that list."""
    scope = _find_exited(caller, scopes)
    if scope is None:
        return
    try:
        scopes.remove(scope)
    except ValueError:  # Another thread has taken it for its own.
        return
    # On any other thread the agent reports that the scope cannot end there.
    if not scope.is_range and scope.thread == get_native_id():
        stack = _stacks[scope.thread]
        while (inner := stack.pop()) is not scope:
            inner.is_range, inner.handle = True, _agent.scope_to_range(inner.handle)
        if not stack:
            del _stacks[scope.thread]
    _agent.end(scope.is_range, scope.handle)
