"""The functions of planetrace.h, in the agent that this process has loaded, if it has."""

from __future__ import annotations

import ctypes
import operator
import os
import sys
from collections.abc import Mapping
from typing import SupportsFloat, SupportsIndex

_INT, _UINT, _DOUBLE, _TEXT, _STEP = 1, 2, 3, 4, 5


class _Value(ctypes.Union):
    _fields_ = (
        ("as_int", ctypes.c_int64),
        ("as_uint", ctypes.c_uint64),
        ("as_double", ctypes.c_double),
        ("as_text", ctypes.c_char_p),
    )


class _Arg(ctypes.Structure):
    _fields_ = (
        ("key", ctypes.c_char_p),
        ("type", ctypes.c_uint32),
        ("text_size", ctypes.c_uint32),
        ("value", _Value),
    )


def _find_library() -> ctypes.PyDLL | None:
    if os.name != "posix":
        return None
    try:
        # Its functions never block, so PyDLL spares them letting go of the GIL.
        return ctypes.PyDLL("libplanetrace.so", mode=os.RTLD_NOLOAD)
    except OSError:
        return None


_library = _find_library()
# The level of the running capture. With no agent it stays 0, and nothing below is called.
active_level = ctypes.c_int(0)

if _library is not None:
    active_level = ctypes.c_int.in_dll(_library, "planetrace_active_level")
    _named = (ctypes.c_int, ctypes.c_char_p, ctypes.c_size_t)
    _with_args = (*_named, ctypes.POINTER(_Arg), ctypes.c_size_t)
    for _name, _result, _parameters in (
        ("begin_named", ctypes.c_uint64, _with_args),
        ("range_start", ctypes.c_uint64, _with_args),
        ("instant", None, _with_args),
        ("counter", None, (*_named, ctypes.c_double)),
        ("end", None, (ctypes.c_uint64,)),
        ("range_end", None, (ctypes.c_uint64,)),
    ):
        _function = getattr(_library, f"planetrace_{_name}")
        _function.restype, _function.argtypes = _result, _parameters


def is_recording(level: int) -> bool:
    """Always false for torch.compile, whose graphs must not change when a capture starts."""
    if active_level.value < level:
        return False
    return not sys._getframe(1).f_globals.get("__name__", "").startswith("torch._dynamo")


# torch.compiler.assume_constant_result: Dynamo calls it once, and neither traces nor guards it.
is_recording._dynamo_marked_constant = True  # type: ignore[attr-defined]


def _check_readable(value: object) -> None:
    if getattr(value, "is_cuda", False) and sys.modules["torch"].cuda.is_current_stream_capturing():
        raise RuntimeError("reading it would spoil a CUDA graph")


# Conversions run only during a capture, so they must never raise into the job.
def _utf8(text: object) -> bytes:
    try:
        _check_readable(text)
        shown = str(text)
    except Exception as error:
        shown = f"(unreadable {type(text).__name__}: {type(error).__name__})"
    return shown.encode(errors="backslashreplace")


def _fill(arg: _Arg, value: object) -> None:
    if isinstance(value, int) and -(2**63) <= value < 2**63:
        arg.type, arg.value.as_int = _INT, value
    elif isinstance(value, int) and 0 <= value < 2**64:
        arg.type, arg.value.as_uint = _UINT, value
    elif isinstance(value, float):
        arg.type, arg.value.as_double = _DOUBLE, value
    else:
        text = _utf8(value)
        arg.type, arg.text_size, arg.value.as_text = _TEXT, len(text), text


def _pack(args: Mapping[str, object], step: SupportsIndex | None) -> ctypes.Array[_Arg]:
    packed = (_Arg * (len(args) + (step is not None)))()
    slots = iter(packed)
    if step is not None:
        first = next(slots)
        first.type, first.value.as_int = _STEP, operator.index(step)
    for arg, (key, value) in zip(slots, args.items(), strict=True):
        arg.key = _utf8(key)
        _fill(arg, value)
    return packed


def begin(
    is_range: bool, level: int, name: str, args: Mapping[str, object], step: SupportsIndex | None
) -> int:
    assert _library is not None
    text = _utf8(name)
    start = _library.planetrace_range_start if is_range else _library.planetrace_begin_named
    packed = _pack(args, step) if args or step is not None else None
    handle: int = start(level, text, len(text), packed, len(packed or ()))
    return handle


def end(is_range: bool, handle: int) -> None:
    assert _library is not None
    (_library.planetrace_range_end if is_range else _library.planetrace_end)(handle)


def scope_to_range(handle: int) -> int:
    assert _library is not None
    # Found only now, since a job may have an older agent, which lacks it.
    convert = getattr(_library, "planetrace_scope_to_range", None)
    if convert is None:
        return 0
    convert.restype, convert.argtypes = ctypes.c_uint64, (ctypes.c_uint64,)
    range_handle: int = convert(handle)
    return range_handle


def instant(level: int, name: str, args: Mapping[str, object]) -> None:
    assert _library is not None
    text = _utf8(name)
    _library.planetrace_instant(level, text, len(text), _pack(args, None), len(args))


def counter(level: int, name: str, value: SupportsFloat) -> None:
    assert _library is not None
    try:
        _check_readable(value)
        number = float(value)
    except Exception as error:
        return instant(level, name, {"not_a_number": error})
    text = _utf8(name)
    _library.planetrace_counter(level, text, len(text), number)
