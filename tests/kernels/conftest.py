import pytest

import jaxflash
from jaxflash._native import loader


@pytest.fixture(params=["avx512", "avx2", "portable"])
def instruction_set(request):
    module = loader._cpu()
    before = module.instruction_set()
    if not module.select_instruction_set(request.param):
        pytest.skip(f"this processor has no {request.param}")
    assert jaxflash.describe_backend() == f"cpu ({request.param})"
    yield
    module.select_instruction_set(before)
