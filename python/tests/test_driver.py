"""Missing, old and failing drivers, and the fallbacks for CUDA 12.0, with a fake driver."""

import ctypes.util
import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

from c_programs import HERE, NVIDIA, OLDEST_HEADERS, fake_driver, library_path
from rig import MIB, TARGET, random, run_alone, run_command
from test_process import FORK_BESIDE_RESULTS

pytestmark = [
    pytest.mark.cpu,
    pytest.mark.skipif(
        not (OLDEST_HEADERS / "cuda.h").exists(), reason="needs scripts/requirements.txt"
    ),
]


@pytest.fixture(scope="module")
def drivers(tmp_path_factory):
    """The variables that load each kind of driver."""
    folders = {kind: tmp_path_factory.mktemp(kind) for kind in ["12.0", "11.1", "broken"]}
    fake_driver(folders["12.0"])
    fake_driver(folders["11.1"], "-DBEFORE_POOLS")
    (folders["broken"] / "libcuda.so.1").write_text("no library")
    return {kind: library_path(at) | {"GPUFERRY_DEVICE": "0"} for kind, at in folders.items()}


@pytest.mark.parametrize(
    ("kind", "variables", "words"),
    [
        ("broken", {}, ["did not load", "install NVIDIA driver 525"]),
        ("11.1", {}, ["too old", "cuMemPoolCreate", "install NVIDIA driver 525"]),
        ("12.0", {"FAKE_VERSION": "11080"}, ["CUDA 11.8 only", "install NVIDIA driver 525"]),
        ("12.0", {"FAKE_INIT": "34"}, ["stub", "LD_LIBRARY_PATH"]),
        ("12.0", {"FAKE_INIT": "100"}, ["sees no GPU", "CUDA_VISIBLE_DEVICES"]),
        ("12.0", {"FAKE_INIT": "803"}, ["did not start", "803", "nvidia-smi"]),
        ("12.0", {"GPUFERRY_DEVICE": "cuda:1"}, ["no GPU 1", "1 visible", "choose one"]),
    ],
)
def test_a_gpu_that_cannot_be_had_says_why_and_what_to_do(drivers, kind, variables, words):
    variables = drivers[kind] | variables
    ended = run_command("vecadd", "--n", "1", **variables)
    raised, _ = run_alone(
        """
        try:
            gpuferry.to_device(np.ones(1))
        except gpuferry.NoDeviceError as error:
            print(error)
        """,
        **variables,
    )
    assert ended.returncode == 1 and all(word in ended.stderr and word in raised for word in words)
    if variables["GPUFERRY_DEVICE"] == "0":
        ended = run_command("vecadd", "--n", "1", **variables | {"GPUFERRY_DEVICE": "auto"})
        assert ended.returncode == 0 and "CPU device" in ended.stderr and words[0] in ended.stderr


@pytest.mark.parametrize(
    ("fault", "ordinal", "code"), [("FAKE_BUSY", 0, 46), ("FAKE_BUSY", 1, 46), ("FAKE_FULL", 0, 2)]
)
def test_info_lists_a_gpu_that_is_busy_or_full_with_the_reason(drivers, fault, ordinal, code):
    variables = drivers["12.0"] | {"FAKE_GPUS": "2", fault: str(ordinal), "GPUFERRY_DEVICE": "auto"}
    report = json.loads(run_command("info", "--json", **variables).stdout)
    reasons = [each["unavailable_reason"] for each in report["devices"]]
    assert f"code {code}" in reasons.pop(ordinal) and reasons == [None]
    assert (report["device"]["ordinal"], report["no_gpu_reason"]) == (0, None)
    for chosen, status in [("auto", 0), (str(1 - ordinal), 0), (str(ordinal), 1)]:
        ended = run_command("info", "--device", chosen, **variables)
        assert ended.returncode == status and "Device 0: Fake" in ended.stdout
        assert "Device 1: Fake" in ended.stdout
        if fault == "FAKE_BUSY" or chosen != "1":
            assert f"code {code}" in ended.stdout.split("\n\n")[ordinal]
    ended = run_command("vecadd", "--device", str(ordinal), **variables)
    assert f"can't open GPU {ordinal}" in ended.stderr and "--device" in ended.stderr


@pytest.fixture
def compile_half(drivers, tmp_path):
    """Runs a kernel that needs one of CUDA's headers and one of the user's, with no CUDA in sight
    but what the given variables lead to."""
    if any(Path("/usr/local").glob("cuda*")) or ctypes.util.find_library("nvrtc"):
        pytest.skip("the machine's own toolkit would be found")
    np.save(tmp_path / "a.npy", np.arange(9, dtype="u1"))
    (tmp_path / "my headers").mkdir()
    (tmp_path / "my headers/mine.h").write_text("typedef __half number;")
    (tmp_path / "k.cu").write_text("""
        #include <cuda_fp16.h>
        #include "mine.h"
        #include "gpuferry.cuh"
        extern "C" __global__ void copy(number* in, number* out, gpuferry_chunk chunk) {
            *out = __hadd(*in, *in);
        }
    """)
    unset = ["GPUFERRY_NVRTC", "CUDA_HOME", "CUDA_PATH", "VIRTUAL_ENV", "CONDA_PREFIX", "PATH"]
    bare = drivers["12.0"] | dict.fromkeys(unset, "") | {"HOME": str(tmp_path)}
    bare["LD_LIBRARY_PATH"] = bare["LD_LIBRARY_PATH"].split(":")[0]

    def run(**variables):
        variables = {name: text.format(**bare) for name, text in variables.items()}
        line = ["run", "k.cu", "a.npy", "-o", "b.npy", "-I", "my headers"]
        return run_command(*line, cwd=tmp_path, **bare | variables)

    return run


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("GPUFERRY_NVRTC", f"{NVIDIA}/cuda_nvrtc/lib/libnvrtc.so.12"),
        ("GPUFERRY_NVRTC", f" {NVIDIA}/cuda_nvrtc/lib\r"),
        ("LD_LIBRARY_PATH", f"{{LD_LIBRARY_PATH}}:{NVIDIA}/cuda_nvrtc/lib"),
        ("CUDA_HOME", f"{NVIDIA}/cuda_nvrtc"),
        ("VIRTUAL_ENV", sys.prefix),
        ("PATH", f"{sys.prefix}/bin"),
    ],
    ids=["file", "folder", "library path", "home", "environment", "python"],
)
def test_pips_nvrtc_and_headers_are_found(compile_half, name, value):
    ended = compile_half(**{name: value})
    assert ended.returncode == 0, ended.stderr


def test_a_toolkits_headers_are_found_or_else_missed(compile_half, tmp_path):
    (tmp_path / "cuda/lib64").mkdir(parents=True)
    for library in (NVIDIA / "cuda_nvrtc/lib").glob("libnvrtc*"):
        # A symbolic link would lead to pip's headers.
        shutil.copy(library, tmp_path / "cuda/lib64")
    assert "CUDA 12's own headers" in compile_half(CUDA_HOME=f"{tmp_path}/cuda").stderr
    (tmp_path / "cuda/include").symlink_to(OLDEST_HEADERS)
    assert compile_half(CUDA_HOME=f"{tmp_path}/cuda").returncode == 0
    shutil.rmtree(tmp_path / "cuda")


def test_the_nvrtc_that_knows_the_gpu_is_used(compile_half, tmp_path):
    (tmp_path / "lib").mkdir()
    build = ["cc", "-shared", "-fPIC", HERE / "fake_nvrtc.c", "-o", tmp_path / "lib/libnvrtc.so.13"]
    subprocess.run(build, check=True)
    only_13 = {"FAKE_VERSION": "13000", "CUDA_HOME": str(tmp_path)}
    both = only_13 | {"VIRTUAL_ENV": sys.prefix}
    assert compile_half(**both, FAKE_CAPABILITY="70").returncode == 0
    assert "code 77" in compile_half(**both, FAKE_CAPABILITY="80").stderr
    assert "NVRTC 13 is too new" in compile_half(**only_13, FAKE_CAPABILITY="70").stderr


def test_a_missing_nvrtc_says_what_to_do(drivers, tmp_path):
    np.save(tmp_path / "a.npy", np.ones(3))
    (tmp_path / "k.cu").write_text("__global__ void k() {}")
    variables = drivers["12.0"] | {"GPUFERRY_NVRTC": "/nowhere/libnvrtc.so"}
    ended = run_command("run", "k.cu", "a.npy", "-o", "b.npy", cwd=tmp_path, **variables)
    assert ended.returncode == 1
    assert all(word in ended.stderr for word in ["/nowhere", "install the CUDA toolkit", "PTX"])


@pytest.mark.parametrize("lacking", [{}, {"FAKE_NO_POOLS": "1"}, {"FAKE_PIN_LIMIT": "0"}], ids=str)
def test_the_command_runs_a_kernel_on_cuda_12_0(drivers, tmp_path, lacking):
    x = random((300, 30_001), "u2")
    np.save(tmp_path / "a.npy", x)
    line = ["run", "copy", "a.npy", "-o", "b.npy", "--json", "--timeline"]
    ended = run_command(*line, cwd=tmp_path, **drivers["12.0"] | lacking)
    assert json.loads(ended.stdout)["device"]["driver_version"] == "12.0", ended.stderr
    assert np.array_equal(np.load(tmp_path / "b.npy"), x)


@pytest.mark.parametrize("lacking", [{}, {"FAKE_NO_POOLS": "1"}], ids=str)
def test_any_layout_moves_on_cuda_12_0(drivers, lacking):
    cases = ["test_transfer.py", "test_chunks.py", "test_devices.py"]
    chosen = "(any_ or files_buffers or trimmed) and not (torch or cupy or jax)"
    pytest_there = [sys.executable, "-m", "pytest", "-q", "-k", chosen, *cases]
    variables = os.environ | drivers["12.0"] | lacking
    ended = subprocess.run(pytest_there, cwd=HERE, env=variables, capture_output=True, text=True)
    assert ended.returncode == 0 and " passed" in ended.stdout, ended.stdout + ended.stderr


@pytest.mark.parametrize(
    "lacking",
    [{"FAKE_PIN_LIMIT": str(16 * MIB)}, {"FAKE_PIN_LIMIT": "0"}, {"RUST_MIN_STACK": str(1 << 60)}],
    ids=str,
)
def test_without_pinning_or_threads_a_gibibyte_arrives_and_that_is_reported(drivers, lacking):
    if "RUST_MIN_STACK" in lacking and len(os.sched_getaffinity(0)) == 1:
        pytest.skip("one core needs no thread")
    code = """
        x = np.arange(1 << 27)
        d = gpuferry.to_device(x)
        x[:] = 0
        gpuferry.to_host(d, out=x)
        for start in range(0, len(x), 1 << 20):
            assert (x[start : start + (1 << 20)] == np.arange(start, start + (1 << 20))).all()
        assert d.device.memory_stats().staging_refusals > 0
    """
    assert run_alone(code, **drivers["12.0"] | lacking) == ("", "")


def test_without_threads_the_cpu_device_says_so():
    ended = run_command("vecadd", "--device", "cpu", RUST_MIN_STACK=str(1 << 60))
    assert ended.returncode == 1 and "thread limit" in ended.stderr


def test_each_driver_call_may_fail_in_turn(drivers):
    code = """
        import ctypes, gc, itertools
        driver = ctypes.CDLL("libcuda.so.1")
        driver.fake_held.restype = ctypes.c_size_t
        driver.fake_calls_to_failure.restype = ctypes.c_long
        device = gpuferry.Device(workers=1, pinned_budget=8 << 20)
        gpuferry.set_device(device)
        x = np.arange(1 << 17, dtype=np.uint32).reshape(256, -1)

        def program():
            assert (gpuferry.to_host(gpuferry.to_device([x, x[:4, :9]]))[0] == x).all()
            assert (gpuferry.map_chunks(lambda part: part, x, chunk=100) == x).all()
            assert all((gpuferry.to_host(each) == x).all() for each in gpuferry.prefetch([x, x]))
            tree = gpuferry.to_device_async([x, x[:4, :9]]).result()
            assert (gpuferry.to_host_async(tree).result()[0] == x).all()

        errors = 0
        for call in itertools.count(1):
            driver.fake_fail_at(call)
            try:
                program()
            except gpuferry.Error:
                errors += 1
            if driver.fake_calls_to_failure() > 0:
                break
            program()
            gc.collect(0), device.trim()
            assert device.memory_stats().device_in_use == 0, call
            assert driver.fake_held(1) == driver.fake_held(2) == 0, call
        print(errors)
    """
    errors, noise = run_alone(code, **drivers["12.0"])
    assert int(errors) > 50 and noise == ""


@pytest.mark.parametrize("use", ["transfer.result()", "del transfer", "kept.append(transfer)"])
def test_a_failure_that_nobody_collects_gives_a_warning(drivers, use):
    code = f"""
        import ctypes
        driver, x, kept = ctypes.CDLL("libcuda.so.1"), np.ones(1 << 23), []
        d = gpuferry.to_device_async(x).result()
        # These are calls for the job's slices. Some failures do no harm.
        for call in range(20, 26):
            driver.fake_fail_at(call)
            transfer = gpuferry.to_device_async(x, out=d)
            while not transfer.done():
                pass
            driver.fake_fail_at(0)
            try:
                {use}
            except gpuferry.DeviceError:
                print("raised")
    """
    printed, noise = run_alone(code, **drivers["12.0"])
    is_warned = "TransferWarning: a transfer failed" in noise
    assert ("raised" in printed, is_warned) == ("result" in use, "result" not in use)


def test_a_forked_child_is_refused_the_driver(drivers):
    code = """
        import os, warnings
        warnings.simplefilter("ignore")
        d = gpuferry.to_device(np.ones(1 << 20))
        if os.fork() == 0:
            try:
                gpuferry.Device(0, workers=1)
            except gpuferry.ForkError as error:
                print(error)
        else:
            os.wait()
    """
    assert "spawn" in run_alone(code, **drivers["12.0"])[0]


def test_a_driver_that_another_library_started_before_a_fork_is_no_missing_gpu(drivers):
    code = """
        import ctypes, pytest
        ctypes.CDLL("libcuda.so.1")
        with pytest.raises(gpuferry.ForkError, match="spawn"):
            gpuferry.to_device(np.ones(1))
        assert gpuferry.device_count() == 0
    """
    run_alone(code, **drivers["12.0"] | {"FAKE_INIT": "3", "GPUFERRY_DEVICE": "auto"})


def test_a_fork_copies_live_results_and_no_other_pinned_memory(drivers):
    run_alone(FORK_BESIDE_RESULTS, **drivers["12.0"])


def test_the_cudarc_crate_copies_to_and_from_a_slice(drivers):
    example = TARGET / "debug/examples/cudarc_slice"
    # The fake driver has no default pool for cudarc to allocate from.
    variables = os.environ | drivers["12.0"] | {"FAKE_NO_POOLS": "1"}
    ended = subprocess.run([example], env=variables, capture_output=True, text=True, timeout=60)
    assert ended.returncode == 0 and "8192 bytes" in ended.stdout, ended.stderr
