"""The tests run on the first GPU if there is one, and otherwise on the CPU."""

import os
import shlex
import subprocess
from pathlib import Path

import pytest
import torch

from mla import _jit

ROOT = Path(__file__).resolve().parents[2]


def pytest_collection_modifyitems(items):
    for item in items:
        if item.get_closest_marker("gpu") and not torch.cuda.is_available():
            item.add_marker(pytest.mark.skip(reason="needs a GPU"))


@pytest.fixture(autouse=True, scope="session")
def _quick_builds(tmp_path_factory):
    """Halves the time of each of some sixty CPU builds, by -O1 and precompiled standard headers.

    They get a cache of their own. A build from other headers than the checkout's, as a wheel's is, keeps its flags.
    """
    if torch.cuda.is_available():
        yield
        return
    folder, compiler = tmp_path_factory.mktemp("compiler"), os.environ.get("CXX") or "c++"
    headers = ("algorithm", "array", "atomic", "cmath", "optional", "span", "string", "thread", "vector")
    (standard := folder / "standard.hpp").write_text("".join(f"#include <{name}>\n" for name in headers))
    flags = ["-std=c++20", "-fPIC", "-fvisibility=hidden", "-O1"]
    subprocess.run([*shlex.split(compiler), *flags, standard, "-o", f"{standard}.gch"], check=True)
    (wrapper := folder / "c++").write_text(f"""#!/bin/sh
        case " $* " in *{shlex.quote(f" -I{_jit.include_dir()} ")}*)
          exec {compiler} -include {shlex.quote(str(standard))} "$@" -O1
        esac
        exec {compiler} "$@"
    """)
    wrapper.chmod(0o755)
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("CXX", str(wrapper))
        patch.setenv("MLA_CACHE_DIR", str(_jit.cache_dir() / "tests"))
        yield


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
