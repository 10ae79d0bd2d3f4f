import os

import pytest
from filelock import FileLock

from scripts.build_kernels import INSTRUCTION_SETS
from testkit import kernel_driver


@pytest.fixture(scope="module", params=list(INSTRUCTION_SETS))
def driver(request, tmp_path_factory, worker_id):
    if os.name == "nt":
        pytest.skip("the driver needs AddressSanitizer; tests/runtime checks the kernels there")
    base = tmp_path_factory.getbasetemp()
    folder = base.parent if worker_id != "master" else base
    with FileLock(folder / f"{request.param}.lock"):
        command = kernel_driver.build(request.param, folder)
    running = kernel_driver.Driver(command)
    yield running
    running.close()
