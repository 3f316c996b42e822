"""Packaging, compilation on first use, and builds ahead of time."""

import contextlib
import itertools
import multiprocessing
import os
import re
import shlex
import shutil
import signal
import subprocess
import sys
import time
import zipfile
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from pathlib import Path

import pytest
import torch

import mla
from mla import _configs, _jit, build

SMALL = _configs.Merge("cpu", "float")  # the quickest to compile
USE_SMALL = "import torch, mla; print(mla.merge(torch.ones(2, 1, 1, 8), torch.zeros(2, 1, 1))[0].sum().item())"
FORK = multiprocessing.get_context("fork")

pytestmark = pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")


def python(*arguments, **options):
    result = subprocess.run([sys.executable, *arguments], capture_output=True, text=True, timeout=600, **options)
    assert result.returncode == 0, result.stdout + result.stderr
    return result


def use_compiler(monkeypatch, folder, first_step):
    """A C++ compiler that runs a shell command and then the real one."""
    path = folder / "wrapped-c++"
    path.write_text(f'#!/bin/sh\n{first_step}\nexec {os.environ.get("CXX", "c++")} "$@"\n')
    path.chmod(0o755)
    monkeypatch.setenv("CXX", str(path))


def test_the_version_is_that_of_the_headers():
    header = Path(mla.include_dir(), "mla", "version.hpp").read_text()
    assert mla.__version__ == ".".join(re.findall(r"#define MLA_VERSION_[A-Z]+ (\d+)", header))


def test_the_pairs_of_caches_that_share_a_kernel_are_those_of_the_headers():
    formats = ("bf16", "fp16", "fp8_e4m3fn", "fp8_e4m3fnuz", "mxfp4", "ds_v32", "ds_v4", "ds_v4_fnuz", "ds_v41")
    source = '#include "mla/check/decode.hpp"\nusing namespace mla;\n'
    for cache, extra in itertools.product((*formats, "ds_v41_fp4"), repeat=2):
        source += f"static_assert(detail::joins<{cache}, {extra}> == {int(_configs.joins('bf16', cache, extra))});\n"
    command = ["c++", "-std=c++20", "-fsyntax-only", f"-I{mla.include_dir()}", "-xc++", "-"]
    subprocess.run(command, input=source, text=True, check=True)


def test_a_wheel_made_from_the_sdist_works_outside_the_checkout_with_an_unwritable_home(root, tmp_path):
    python("-m", "build", "--no-isolation", "--outdir", tmp_path, root)
    (wheel,) = tmp_path.glob("mla_kernels-*-py3-none-any.whl")
    site, home = tmp_path / "site packages", tmp_path / "home"
    zipfile.ZipFile(wheel).extractall(site)
    assert (site / "mla" / "py.typed").exists()
    home.touch()  # nothing can be made below a file, even by root
    variables = {name: value for name, value in os.environ.items() if name not in ("MLA_CACHE_DIR", "XDG_CACHE_HOME")}
    variables |= {"HOME": str(home), "PYTHONPATH": os.pathsep.join([str(site), os.getenv("PYTHONPATH", "")])}
    result = python("-c", f"{USE_SMALL}; print(mla.include_dir())", cwd=tmp_path, env=variables)
    assert result.stdout.splitlines() == ["8.0", str(site / "mla" / "include")]
    assert "Set MLA_CACHE_DIR" in result.stderr
    assert "mla: compiling merge --target cpu" in result.stderr


def build_in_own_group(folder):
    os.setpgrp()
    _jit.build(SMALL, folder)


def test_after_a_killed_build_eight_ranks_compile_once(tmp_path, monkeypatch):
    folder, started, log = tmp_path / "cache", tmp_path / "started", tmp_path / "log"
    monkeypatch.setattr("tempfile.tempdir", str(tmp_path))
    with monkeypatch.context() as patch:
        use_compiler(patch, tmp_path, f"echo $$ > {started}.new; mv {started}.new {started}; exec sleep 600")
        victim = FORK.Process(target=build_in_own_group, args=(folder,))
        victim.start()
    while not started.exists():
        assert victim.is_alive()
        time.sleep(0.05)
    os.killpg(victim.pid, signal.SIGKILL)
    victim.join()

    try:  # the victim's compiler lives on meanwhile
        use_compiler(monkeypatch, tmp_path, f'echo "$@" >> {log}')
        with ProcessPoolExecutor(8, FORK) as pool:
            (library,) = set(pool.map(_jit.build, [SMALL] * 8, [folder] * 8))
    finally:
        with contextlib.suppress(ProcessLookupError):
            os.kill(int(started.read_text()), signal.SIGKILL)
    assert log.read_text().count(" -c ") == 1
    assert list(folder.glob("*.so")) == [library]


def test_a_changed_header_is_compiled_anew(tmp_path, monkeypatch):
    before = _jit.build(SMALL, _jit.cache_dir())
    shutil.copy(before, tmp_path)
    headers = shutil.copytree(mla.include_dir(), tmp_path / "include")
    monkeypatch.setattr(_jit, "include_dir", lambda: str(headers))
    monkeypatch.setattr(_jit, "_headers_hash", _jit._headers_hash.__wrapped__)
    assert _jit.build(SMALL, tmp_path).name == before.name  # where the headers lie does not matter
    (headers / "mla" / "mla.hpp").write_text("#include <a_changed_header>\n")
    with pytest.raises(RuntimeError, match=r"(?s)could not compile merge.*a_changed_header"):
        _jit.build(SMALL, tmp_path)


def test_an_impossible_config_gives_its_sentence_alone(tmp_path):
    with pytest.raises(RuntimeError, match=r"--latent 384: Config::latent must be 256 or 512\.$"):
        _jit.build(_configs.Append("cpu", "bf16", "bf16", 384), tmp_path)


def test_a_fork_during_a_build_blocks_nobody(tmp_path, monkeypatch):
    started, forked = tmp_path / "started", tmp_path / "forked"
    use_compiler(monkeypatch, tmp_path, f"touch {started}; until [ -e {forked} ]; do sleep 0.05; done")
    with ThreadPoolExecutor(1) as thread:
        building = thread.submit(_jit.build, SMALL, tmp_path)
        while not (started.exists() or building.done()):
            time.sleep(0.05)
        worker = FORK.Process(target=time.sleep, args=(600,))
        waiter = FORK.Process(target=_jit.build, args=(SMALL, tmp_path))
        try:
            worker.start()
            waiter.start()
            forked.touch()
            building.result()
            waiter.join(60)
            assert waiter.exitcode == 0
        finally:
            worker.kill()
            waiter.kill()


@pytest.mark.parametrize("damage", ["half", "hole", "empty"])
def test_a_damaged_library_is_never_loaded(damage, tmp_path, monkeypatch, caplog):
    sound = _jit.build(SMALL, _jit.cache_dir()).read_bytes()
    half = len(sound) // 2
    damaged = {"half": sound[:half], "hole": sound[:64] + bytes(half) + sound[64 + half :], "empty": b""}[damage]
    (library := tmp_path / _jit._file_name(SMALL)).write_bytes(damaged)
    monkeypatch.setenv("MLA_CACHE_DIR", str(tmp_path))
    monkeypatch.setenv("CXX", "no-such-compiler")
    with pytest.raises(RuntimeError, match="mla needs no-such-compiler"):
        _jit.load(SMALL)
    assert f"{library} is damaged" in caplog.text


def test_half_a_library_is_compiled_anew_even_with_a_space_in_tmpdir(tmp_path, environment):
    library = Path(shutil.copy(_jit.build(SMALL, _jit.cache_dir()), tmp_path))
    os.truncate(library, library.stat().st_size // 2)
    (spaced := tmp_path / "my tmp").mkdir()
    variables = {"MLA_CACHE_DIR": str(tmp_path), "TMPDIR": str(spaced)}
    assert python("-c", USE_SMALL, env=environment | variables).stdout == "8.0\n"


def test_with_a_space_in_every_folder_the_error_says_so(tmp_path, monkeypatch):
    (spaced := tmp_path / "my tmp").mkdir()
    monkeypatch.setattr("tempfile.tempdir", str(spaced))
    with pytest.raises(RuntimeError, match=r"a space, \$ or \| in the path breaks the build. Set TMPDIR"):
        _jit.build(SMALL, spaced)


def test_rocm_from_pip_is_found(tmp_path, monkeypatch):
    (tmp_path / "rocm/bin").mkdir(parents=True)
    for name, text in {"rocm/bin/hipcc": "", "rocm-sdk": f"echo expanding; echo {tmp_path}/rocm"}.items():
        (tmp_path / name).write_text(f"#!/bin/sh\n{text}\n")
        (tmp_path / name).chmod(0o755)
    monkeypatch.setenv("PATH", str(tmp_path))
    monkeypatch.delenv("ROCM_HOME", raising=False)
    monkeypatch.delenv("ROCM_PATH", raising=False)
    config = _configs.Decode("gfx942", "bf16", "bf16", "bf16", "page_list", 512, 64, 16, 1, rows=16)
    assert _jit._compiler(config) == tmp_path / "rocm/bin/hipcc"
    with _jit._environment("gfx942"):
        assert os.environ["ROCM_HOME"] == str(tmp_path / "rocm")


def test_an_old_torch_is_named():
    program = "import torch; torch.__version__ = type(torch.__version__)('2.7.1+rocm6.3'); import mla"
    beside = Path(mla.__file__).parents[1]
    done = subprocess.run([sys.executable, "-c", program], cwd=beside, capture_output=True, text=True, check=False)
    assert "mla needs torch 2.8 or later, not 2.7.1+rocm6.3" in done.stderr


def test_with_no_compiler_the_error_gives_the_command_that_mends_it(tmp_path, monkeypatch):
    monkeypatch.setenv("MLA_CACHE_DIR", str(tmp_path))
    with monkeypatch.context() as patch:
        patch.setenv("CXX", "no-such-compiler")
        with pytest.raises(RuntimeError, match="mla needs no-such-compiler") as caught:
            _jit.load(SMALL)
    build._main(shlex.split(str(caught.value).partition("python -m mla.build")[2]))
    monkeypatch.setenv("CXX", "no-such-compiler")
    out = torch.empty(1, 1, 8)
    _jit.load(SMALL)(torch.ones(2, 1, 1, 8), torch.zeros(2, 1, 1), None, out, torch.empty(1, 1), False)
    assert out.sum() == 8


@pytest.mark.parametrize(
    "config",
    [
        _configs.Decode("gfx950", "fp8_e4m3fn", "mxfp4", "fp16", "top_k", 256, 0, 16, 64, (0, 32, 4, 0), "fast", True),
        _configs.Decode("sm_90a", "bf16", "bf16", "bf16", "page_list", 512, 64, 20, 1, rows=32),
        _configs.KernelRows("cpu"),
        _configs.Decode("cpu", "fp16", "fp16", "fp16", "block_table"),
        _configs.Append("gfx942", "float", "ds_v32", 512, 0),
        _configs.Quantize("cpu", "fp16", "fp8_e4m3fnuz"),
        _configs.Decode("sm_90a", "bf16", "ds_v4", "float", "top_k_positions", 512, 0, 16, 2, rows=16),
        _configs.Decode("cpu", "bf16", "bf16", "bf16", "page_list", window=True, interleaved=True),
        _configs.Gather("gfx950", "float", "ds_v41_fp4", 512, 0),
        _configs.Merge("cpu", "bf16", float_parts=True),
        _configs.Decode("sm_90a", "bf16", "ds_v41", "bf16", "top_k", 512, 0, 64, 32, rows=64, extra="ds_v41_fp4"),
        _configs.QuantizeOutput("gfx942", "bf16", "fp8_e4m3fnuz"),
    ],
    ids=lambda config: f"{config.operation}-{config.target}",
)
def test_a_configs_arguments_name_that_config_alone(config):
    assert build._configs(build._parse(config.arguments().split())) == [config]


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--heads 16 257", "--heads: expected 1 to 256, got 257"),
        ("--target sm_90a --page-size 1 --rows 48", "--rows: no kernel has 48 rows"),
        ("--query fp16", "allow no decode"),
        ("quantize", "quantize needs an fp8"),
    ],
)
def test_a_command_that_would_not_build_what_it_names_is_refused(flags, message, capsys):
    with pytest.raises(SystemExit) as caught:
        build._main([*flags.split(), "--target", "cpu"])
    assert message in f"{caught.value}{capsys.readouterr().err}"


def test_a_repeated_option_keeps_all_its_values_and_not_the_default():
    options = build._parse(["append", "--target", "cpu", "--cache", "fp16", "mxfp4", "--cache", "ds_v32"])
    assert [config.cache for config in build._configs(options)] == ["fp16", "mxfp4", "ds_v32"]


def test_an_engines_command_covers_each_tile_that_its_query_tokens_need():
    options = build._parse(["--target", "sm_90a", "--heads", "16", "--page-size", "64", "--query-tokens", "4"])
    configs = build._configs(options)
    assert [config.rows for config in configs if config.operation == "decode"] == [16, 32, 64]
    assert {config.operation for config in configs} == {"decode", "append", "merge"}


@pytest.mark.parametrize(
    ("flags", "kernels"),
    [
        ("--heads 128", [((), 64)]),
        ("--heads 16", [((), 16), ((), 64)]),  # the second for batch invariance
        ("--heads 16 --paging top_k --query-tokens 4", [((), 16)]),
        ("--tile 0,32,0,0", [((0, 32, 0, 0), 0), ((), 32), ((), 64)]),
        ("--tile 64,16,4,2,1", [((64, 16, 4, 2, 1), 0)]),
        ("--tile 0,48,0,0", [((0, 48, 0, 0), 0)]),
    ],
)
def test_it_builds_no_kernel_that_no_call_needs(flags, kernels):
    options = build._parse(["decode", "--target", "sm_90a", "--page-size", "64", *flags.split()])
    assert [(config.tile, config.rows) for config in build._configs(options)] == kernels


def cross_hipcc(root, folder):
    """A ROCm folder whose hipcc is the cross toolchain, or None if that is not installed."""
    prefix = os.getenv("MLA_ROCM_DEVICE_LIBS", Path.home() / ".cache/mla/rocm-device-libs")
    bitcode = Path(prefix, "lib/amdgcn/bitcode")
    if not (shutil.which("clang++-22") and bitcode.is_dir()):
        return None
    flags = f"--rocm-path=/usr --rocm-device-lib-path={bitcode} -include {root}/cmake/hip-cross/hip52_compat.h"
    (folder / "bin").mkdir()
    (folder / "bin/hipcc").write_text(f'#!/bin/sh\nexec clang++-22 -x hip {flags} "$@"\n')
    (folder / "bin/hipcc").chmod(0o755)
    return folder


@pytest.mark.skipif(torch.cuda.is_available(), reason="the other tests compile for this GPU")
@pytest.mark.parametrize("target", ["sm_90a", "gfx942"])
def test_a_gpu_config_builds_without_a_gpu(target, root, tmp_path, monkeypatch):
    if target == "sm_90a" and not shutil.which("nvcc"):
        pytest.skip("needs nvcc")
    if target == "gfx942" and not shutil.which("hipcc"):
        monkeypatch.setenv("ROCM_HOME", str(cross_hipcc(root, tmp_path) or pytest.skip("needs a HIP compiler")))
    config = _configs.Decode(target, "bf16", "fp8_e4m3fn", "bf16", "page_list", 512, 64, 16, 1, rows=16)
    path = _jit.build(config, _jit.cache_dir())
    library = path.read_bytes()
    rows = set(re.findall(rb"decode_kernelI\w*?Li(\d+)E", library))  # the last template argument, as it is mangled
    assert rows == {b"16"}
    assert target.encode() in library
    # It may look up torch's C functions while it runs, but links no library or symbol of torch.
    linked = subprocess.run(["readelf", "-W", "-d", "--dyn-syms", path], capture_output=True, text=True, check=True)
    needs = [line for line in linked.stdout.splitlines() if "(NEEDED)" in line or " UND " in line]
    assert any("libc.so" in line for line in needs)
    assert not [line for line in needs if "torch" in line or "c10" in line or "_ZN2at" in line]
