"""Real programs and libraries under `gpuferry exec`."""

import json
import sys

import pytest

from c_programs import (
    HERE,
    ROOT,
    TOOLKIT,
    compile_cuda,
    library_path,
    needs_nvcc,
    needs_two_cores,
    run_under_exec,
)

pytestmark = [pytest.mark.gpu, needs_two_cores]
MISTAKES = ROOT / "crates/gpuferry-cli/examples/mistakes"


@pytest.mark.parametrize(
    ("allocator", "arguments", "options"),
    [
        ("backend:native", ["compile"], []),
        ("backend:cudaMallocAsync", [], []),
        ("expandable_segments:True", [], []),
        ("backend:native", [], ["--timeline"]),
    ],
)
def test_pytorch(torch, allocator, arguments, options):
    line = sys.executable, HERE / "programs/pytorch.py", *arguments
    output, report = run_under_exec(*line, options=options, PYTORCH_CUDA_ALLOC_CONF=allocator)
    assert output == "PASS\n" and report["taken"]["copies"] >= 17
    assert set(report["left"]) <= {"small", "pinned"}


@pytest.mark.parametrize(
    ("module", "least_taken", "code"),
    [
        ("cupy", 2, "d = cupy.empty_like(x); d.set(x); y = (d + 1).get() - 1"),
        ("jax", 0, "y = np.asarray(jax.device_put(x) + 1) - 1"),
        ("numba.cuda", 2, "y = numba.cuda.to_device(x).copy_to_host()"),
    ],
)
def test_other_libraries(module, least_taken, code):
    pytest.importorskip(module)
    start = f"import numpy as np, {module}; x = np.arange(1 << 23, dtype='i4')"
    output, report = run_under_exec(sys.executable, "-c", f"{start}; {code}; print((x == y).all())")
    assert output == "True\n" and report["taken"]["copies"] >= least_taken
    assert "staging-failed" not in report["left"]


@needs_nvcc
@pytest.mark.parametrize(
    "flags", [[], ["--cudart=shared"], ["--default-stream=per-thread"]], ids=str
)
def test_each_kind_of_cudart_is_reached(tmp_path, flags):
    program = compile_cuda(MISTAKES / "pageable_async.cu", tmp_path / "program", *flags)
    output, report = run_under_exec(program, **library_path(TOOLKIT / "lib64"))
    assert (output, report["taken"]["copies"], report["left"]) == ("PASS\n", 16, {})


@needs_nvcc
@pytest.mark.parametrize(
    ("name", "kernel", "cause", "words"),
    [
        ("pageable_async", "twice", "driver-route", "cudaMallocHost"),
        ("default_stream", "converge", "no-overlap", "default stream"),
        ("tiny_copies", "twice", "small-copies", "one buffer"),
    ],
)
def test_a_classic_mistake_gets_its_verdict(tmp_path, name, kernel, cause, words):
    program, saved = compile_cuda(MISTAKES / f"{name}.cu", tmp_path / name), tmp_path / "t.json"
    output, report = run_under_exec(program, options=["--observe", "--trace", saved])
    [verdict] = [trace["verdict"] for trace in report["traces"]]
    assert (output, verdict["cause"]) == ("PASS\n", cause), verdict
    assert words in verdict["finding"] + verdict["advice"]
    spans = json.loads(saved.read_text())["traceEvents"]
    assert {span["name"] for span in spans if span.get("cat") == "kernel"} == {kernel}
