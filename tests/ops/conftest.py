"""Every operator test runs on the CPU and again on the GPU back end."""

import pytest

from plait.runtime import devices
from tests.support import FAMILIES, HAS_TRITON, configured, is_interpreted


def pytest_generate_tests(metafunc):
    marks = {mark.name for mark in metafunc.definition.iter_markers()}
    places = list(FAMILIES) if "target" in metafunc.fixturenames else ["cpu"]
    if HAS_TRITON and not ("cpu_only" in marks or ("large" in marks and is_interpreted())):
        is_long = "slow_in_triton" in marks and is_interpreted()
        places.append(pytest.param("cuda", marks=[pytest.mark.full] * is_long))
    metafunc.parametrize("back_end", places, indirect=True)


@pytest.fixture(autouse=True)
def back_end(request):
    name = request.param
    with configured(target=name) if name in FAMILIES else devices.using(name):
        yield name


@pytest.fixture
def target(back_end):
    """On the CPU, it asks for a run with each family's table."""
    return back_end
