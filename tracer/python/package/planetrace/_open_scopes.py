"""Pairs each exit with its own entry, and keeps scopes that overlap from cutting each other short.

A thread's scopes must nest. Code that can be suspended overlaps whatever runs meanwhile, so there a
range is recorded, which need not nest. That cannot always be seen in advance, as with greenlets or
an ExitStack, so a scope also becomes a range when the one around it ends first.
"""

from __future__ import annotations

import opcode
import sys
from _thread import get_native_id
from collections.abc import Mapping
from types import FrameType
from typing import SupportsIndex

from planetrace import _agent

# inspect.CO_GENERATOR, CO_COROUTINE and CO_ASYNC_GENERATOR; inspect takes long to import.
_CAN_BE_SUSPENDED = 0x20 | 0x80 | 0x200

# Each thread's open scopes, outermost first. gevent would make a threading.local one a greenlet.
# A signal handler or a finalizer can open a scope between any two lines here, so a thread's list
# stays when it is empty, until there are too many.
_stacks: dict[int, list[OpenScope]] = {}
_MOST_IDLE_STACKS = 4096

# The instruction that calls __enter__ for a `with`, or from 3.14 on the one before the call.
_WITH_OPCODES = {opcode.opmap.get(name) for name in ("SETUP_WITH", "BEFORE_WITH", "LOAD_SPECIAL")}
_WITH_OFFSET = 2 if "LOAD_SPECIAL" in opcode.opmap else 0


class OpenScope:
    __slots__ = ("frame", "handle", "is_range", "stack", "task", "thread")

    def __init__(self, caller: FrameType) -> None:
        self.thread = get_native_id()
        # A `with` exits in the frame that entered. Code that calls __enter__ itself may exit
        # anywhere, most likely in the same task. Only ids are kept, so that nothing lives longer.
        self.frame = id(caller)
        is_with = caller.f_code.co_code[caller.f_lasti - _WITH_OFFSET] in _WITH_OPCODES
        self.task = None if is_with else _current_task()
        self.is_range = bool(caller.f_code.co_flags & _CAN_BE_SUSPENDED)
        self.handle = 0
        self.stack = _stack_of(self.thread)


def _stack_of(thread: int) -> list[OpenScope]:
    if thread not in _stacks and len(_stacks) >= _MOST_IDLE_STACKS:
        for other, stack in _stacks.copy().items():
            if not stack:
                _stacks.pop(other, None)
    return _stacks.setdefault(thread, [])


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
        scope.stack.append(scope)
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
        while scope.stack and (inner := scope.stack.pop()) is not scope:
            inner.is_range, inner.handle = True, _agent.scope_to_range(inner.handle)
    _agent.end(scope.is_range, scope.handle)
