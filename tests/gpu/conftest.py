"""Prints what the tests measured, which pytest would otherwise show only for a failure."""

import pytest

_measured = {}


@pytest.hookimpl(wrapper=True)
def pytest_runtest_call(item):
    try:
        return (yield)
    finally:
        _measured.update(getattr(item.instance, "get_recorded_properties", dict)())


def pytest_terminal_summary(terminalreporter):
    if _measured:
        terminalreporter.section("measured on this machine's GPUs")
        for name, value in _measured.items():
            terminalreporter.line(f"{name}: {value}")
