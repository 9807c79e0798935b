import os
import shutil
import signal
import tempfile

import pytest
import torch
from hypothesis import HealthCheck, Phase, settings

from plait.runtime import devices
from tests.support import FAMILIES, HAS_TRITON, configured, hasten_the_interpreter, is_interpreted

# Every example compiles kernels, so examples are few and failures are not shrunk.
_common = {
    "derandomize": True,
    "database": None,
    "deadline": None,
    "phases": [Phase.explicit, Phase.generate],
    "suppress_health_check": list(HealthCheck),
}
settings.register_profile("quick", max_examples=6, **_common)
settings.register_profile("full", max_examples=30, **_common)
settings.register_profile("emulated", max_examples=3, **_common)
settings.load_profile("quick")


def pytest_configure(config):
    """Tests start from an empty kernel cache, and leave the user's alone."""
    folder = tempfile.mkdtemp(prefix="plait-kernels-")
    config.add_cleanup(lambda: shutil.rmtree(folder, ignore_errors=True))
    os.environ["PLAIT_CACHE_DIR"] = os.environ.get("PLAIT_TEST_CACHE_DIR", folder)
    os.environ["PLAIT_THREADS"] = "2"
    os.environ["TRITON_CACHE_DIR"] = os.environ["PLAIT_CACHE_DIR"] + "/triton"
    # A shell's background jobs ignore Ctrl-C, and so would the processes that tests interrupt.
    signal.signal(signal.SIGINT, signal.default_int_handler)
    if HAS_TRITON and not torch.cuda.is_available():
        os.environ["TRITON_INTERPRET"] = "1"
        hasten_the_interpreter()


def pytest_runtest_setup(item):
    if item.get_closest_marker("real_gpu") and is_interpreted():
        pytest.skip("it needs a GPU")


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(item, call):
    report = yield
    lacks_hardware = item.get_closest_marker("real_gpu") and is_interpreted()
    if report.skipped and os.environ.get("CI") and not lacks_hardware:
        report.outcome, report.longrepr = "failed", f"a skip is a failure in CI: {report.longrepr}"
    return report


@pytest.fixture(params=list(FAMILIES))
def target(request):
    """Runs a test with each family's table."""
    with configured(target=request.param):
        yield request.param


@pytest.fixture
def cuda():
    """Runs a test on the GPU or, where there is none, on Triton's interpreter."""
    if not HAS_TRITON:
        pytest.skip("it needs Triton")
    with devices.using("cuda"):
        yield
