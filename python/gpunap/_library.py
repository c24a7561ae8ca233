"""The calls of `include/gpunap.h`. Both wait for a checkpoint that is in progress."""

import ctypes


def _call(name: str, *arguments: int) -> bool:
    function = getattr(ctypes.CDLL(None), name, None)
    return function is not None and function(*map(ctypes.c_uint64, arguments)) == 0


def declare_dead(address: int, size: int) -> bool:
    """Has the next checkpoint zero a range in place of saving it. False if it is no GPU memory under gpunap."""
    return _call("gpunap_v1_declare_dead", address, size)


def withdraw_dead() -> bool:
    """Withdraws all declarations."""
    return _call("gpunap_v1_withdraw_dead")


def is_present() -> bool:
    """Whether this process runs under gpunap."""
    return declare_dead(0, 0)
