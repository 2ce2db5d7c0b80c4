import os

import pytest
from hypothesis import HealthCheck, settings

# Tests run side by side, a core each.
os.environ.setdefault("OMP_NUM_THREADS", "1")
os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")

# The same examples on every run. `--hypothesis-profile explore` draws new ones, and more.
settings.register_profile(
    "seeded",
    derandomize=True,
    database=None,
    deadline=None,
    max_examples=3,
    suppress_health_check=[HealthCheck.too_slow],
)
settings.register_profile("explore", settings.get_profile("seeded"), derandomize=False, max_examples=9)
settings.load_profile("seeded")


def pytest_addoption(parser):
    parser.addoption("--require-tools", action="store_true", help="fail a test that would skip for want of a tool")
    parser.addoption("--update-golden", action="store_true", help="accept the present C into tests/golden")


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(item):
    report = yield
    if report.skipped and item.config.getoption("--require-tools") and "Skipped: needs " in str(report.longrepr):
        report.outcome, report.longrepr = "failed", report.longrepr[2]
    return report
