from __future__ import annotations

import functools
import sys
from collections.abc import AsyncGenerator, Callable, Generator, Mapping
from typing import Any, SupportsIndex, TypeVar, cast

from planetrace import _open_scopes
from planetrace._agent import is_recording

Function = TypeVar("Function", bound=Callable[..., Any])


class Scope:
    """What `scope` and `step` return: a context manager, and a decorator.

    Any number of threads and tasks may be inside the same one at once.
    """

    __slots__ = ("_args", "_level", "_name", "_open", "_step")

    def __init__(
        self,
        name: str | None,
        level: int,
        args: Mapping[str, object],
        step: SupportsIndex | None = None,
    ) -> None:
        self._name = name
        self._level = level
        self._args = args
        self._step = step
        self._open: list[_open_scopes.OpenScope] = []

    def __enter__(self) -> None:
        if is_recording(self._level):
            caller = sys._getframe(1)
            name = caller.f_code.co_name if self._name is None else self._name
            self._open.append(_open_scopes.begin(caller, self._level, name, self._args, self._step))

    def __exit__(self, kind: object, error: object, traceback: object) -> None:
        if self._open:
            _open_scopes.end(sys._getframe(1), self._open)

    def __call__(self, function: Function) -> Function:
        import inspect

        if isinstance(function, staticmethod | classmethod):
            return type(function)(self(function.__func__))
        name = self._name
        if name is None:
            name = getattr(function, "__qualname__", type(function).__qualname__)
        new_scope = functools.partial(Scope, name, self._level, self._args, self._step)
        if inspect.iscoroutinefunction(function):
            wrapper = _wrap_coroutine(function, new_scope)
        elif inspect.isasyncgenfunction(function):
            wrapper = _wrap_async_generator(function, new_scope)
        elif inspect.isgeneratorfunction(function):
            wrapper = _wrap_generator(function, new_scope)
        else:
            wrapper = _wrap_function(function, new_scope, self._level)
        return cast(Function, functools.wraps(function)(wrapper))


def _wrap_function(
    function: Callable[..., Any], new_scope: Callable[[], Scope], level: int
) -> Callable[..., Any]:
    def wrapper(*args: Any, **kwargs: Any) -> Any:
        if not is_recording(level):
            return function(*args, **kwargs)
        with new_scope():
            return function(*args, **kwargs)

    return wrapper


def _wrap_coroutine(
    function: Callable[..., Any], new_scope: Callable[[], Scope]
) -> Callable[..., Any]:
    async def wrapper(*args: Any, **kwargs: Any) -> Any:
        with new_scope():
            return await function(*args, **kwargs)

    return wrapper


def _wrap_generator(
    function: Callable[..., Any], new_scope: Callable[[], Scope]
) -> Callable[..., Any]:
    def wrapper(*args: Any, **kwargs: Any) -> Generator[Any, Any, Any]:
        with new_scope():
            return (yield from function(*args, **kwargs))

    return wrapper


def _wrap_async_generator(
    function: Callable[..., Any], new_scope: Callable[[], Scope]
) -> Callable[..., Any]:
    # An asynchronous generator has no `yield from`.
    async def wrapper(*args: Any, **kwargs: Any) -> AsyncGenerator[Any, Any]:
        with new_scope():
            inner = function(*args, **kwargs)
            resumption = inner.asend(None)
            while True:
                try:
                    value = await resumption
                except StopAsyncIteration:
                    return
                try:
                    resumption = inner.asend((yield value))
                except GeneratorExit:
                    await inner.aclose()
                    raise
                except BaseException as error:
                    resumption = inner.athrow(error)

    return wrapper
