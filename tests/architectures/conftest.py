"""Parametrizes `architecture` over the catalog: all of it with --all-architectures, otherwise a sample."""

import datetime

import pytest

from .catalog import ARCHITECTURES

SAMPLE_PERIOD_DAYS = 12  # the daily samples cover the catalog in this many days


def pytest_generate_tests(metafunc):
    if "architecture" in metafunc.fixturenames:
        names = list(ARCHITECTURES)
        if not metafunc.config.getoption("--all-architectures"):
            names = names[datetime.date.today().toordinal() % SAMPLE_PERIOD_DAYS :: SAMPLE_PERIOD_DAYS]
        metafunc.parametrize("architecture", names, indirect=True)


@pytest.fixture
def architecture(request):
    pytest.importorskip("transformers", minversion="5", reason="the catalog's configs are those of transformers 5")
    return ARCHITECTURES[request.param]
