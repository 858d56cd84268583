"""A Python job that starts CUDA through the driver that it is given, and answers each line `ok`."""

import ctypes
import sys


def count_devices(driver: ctypes.CDLL) -> int:
    count = ctypes.c_int()
    driver.cuDeviceGetCount(ctypes.byref(count))
    return count.value


def main() -> None:
    driver = ctypes.CDLL(sys.argv[1])
    driver.cuInit(0)
    for _ in sys.stdin:
        print("ok", count_devices(driver), flush=True)


if __name__ == "__main__":
    main()
