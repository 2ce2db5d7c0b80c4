import os

import pytest

# Tests run side by side, a core each.
os.environ.setdefault("OMP_NUM_THREADS", "1")
os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")


def pytest_addoption(parser):
    parser.addoption("--require-tools", action="store_true", help="fail a test that would skip for want of a tool")


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(item):
    report = yield
    if report.skipped and item.config.getoption("--require-tools") and "Skipped: needs " in str(report.longrepr):
        report.outcome, report.longrepr = "failed", report.longrepr[2]
    return report
