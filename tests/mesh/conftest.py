import pytest


@pytest.fixture(scope="package", autouse=True)
def on_the_cpu():
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("NBACCEL_CPU", "1")
        yield
