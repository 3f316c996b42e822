"""The tests run on the first GPU if there is one, and otherwise on the CPU."""

import os
from pathlib import Path

import pytest
import torch

ROOT = Path(__file__).resolve().parents[2]


def pytest_collection_modifyitems(items):
    for item in items:
        if item.get_closest_marker("gpu") and not torch.cuda.is_available():
            item.add_marker(pytest.mark.skip(reason="needs a GPU"))


@pytest.fixture(autouse=True)
def _seed():
    torch.manual_seed(0)


@pytest.fixture
def root():
    return ROOT


@pytest.fixture
def environment():
    """For a child process that imports the checkout's package."""
    return os.environ | {"PYTHONPATH": os.pathsep.join(filter(None, [str(ROOT / "python"), os.getenv("PYTHONPATH")]))}
