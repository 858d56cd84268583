"""Scripts for the tests of `--python`, and the calls that a capture of them should have."""

from pythons import function_of, lines_of, with_parents

WORK = """
    def leaf():
        return len("x")

    def numbers():
        try:
            yield leaf()
            yield 2
        except KeyError:
            yield leaf()

    def fails():
        {}.pop("absent")

    class Thing:
        def __init__(self):
            [].append(1)

    def work():
        for _ in range(3):
            leaf()
        generator = numbers()
        for _ in generator:
            break
        generator.throw(KeyError)
        try:
            fails()
        except KeyError:
            Thing()
        for _ in generator:
            pass
"""

WORK_PATHS = {
    "work": 1,
    "work/leaf": 3,
    "work/leaf/<built-in> len": 3,
    "work/numbers": 2,
    "work/numbers/leaf": 1,
    "work/numbers/leaf/<built-in> len": 1,
    "work/<built-in> throw": 1,
    "work/<built-in> throw/numbers": 1,
    "work/<built-in> throw/numbers/leaf": 1,
    "work/<built-in> throw/numbers/leaf/<built-in> len": 1,
    "work/fails": 1,
    "work/fails/<built-in> pop": 1,
    "work/__init__": 1,
    "work/__init__/<built-in> append": 1,
}

# Whether each thread runs as if nothing traced it, read from the interpreter's own state.
IS_UNHOOKED = """
    import ctypes, sys

    def is_unhooked():
        if sys.version_info >= (3, 12):
            return not any(sys.monitoring.get_tool(i) for i in range(6))
        ctypes.pythonapi.PyThreadState_Get.restype = ctypes.c_void_p
        at = {10: 56, 11: 64}[sys.version_info[1]]
        return not ctypes.c_void_p.from_address(ctypes.pythonapi.PyThreadState_Get() + at).value
"""


def stack_of(session, function):
    [stack] = [
        [*parents, event]
        for line in lines_of(session, "Python")
        for event, parents in with_parents(line)
        if function_of(event) == function
    ]
    return stack
