from contextlib import suppress
from pathlib import Path

import pytest
import torch

with suppress(ImportError):  # the GPU tests run without it
    from hypothesis import HealthCheck, settings

    settings.register_profile(
        "quick",
        max_examples=25,
        derandomize=True,
        deadline=None,
        database=None,
        suppress_health_check=list(HealthCheck),
    )
    settings.load_profile("quick")


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not torch.cuda.is_available():
        pytest.skip("needs a CUDA device")


@pytest.fixture(scope="session", autouse=True)
def hub_settings(tmp_path_factory):
    """No test finds a pretrained encoder, in this process or another, unless it puts these usual settings back."""
    try:
        from huggingface_hub import constants
    except ImportError:  # the GPU tests run without it
        yield {}
        return
    cut_off = {"HF_HUB_OFFLINE": True, "HF_HUB_CACHE": str(tmp_path_factory.mktemp("hub"))}
    usual = {name: getattr(constants, name) for name in cut_off}
    with pytest.MonkeyPatch.context() as patch:
        for name, value in cut_off.items():
            patch.setattr(constants, name, value)
            patch.setenv(name, str(value))
        yield usual


@pytest.fixture(scope="session")
def shared():
    """The folder beside the checkout with real datasets (`data/`) and awkward inputs (`cases/`)."""
    folder = Path(__file__).parents[2] / "shared"
    if not (folder / "data").is_dir():
        pytest.skip("needs the sample data in ../shared")
    return folder
