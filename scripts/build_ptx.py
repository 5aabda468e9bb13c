"""Compiles CUDA sources to PTX with NVRTC. Run it through scripts/build-ptx."""

import argparse
import ctypes
import sys
import sysconfig
from pathlib import Path

# The driver compiles the first target's PTX for every GPU that CUDA 12 supports.
TARGETS = {"PTX": b"compute_50", "CUBIN": b"sm_90"}
# The tests need a cubin too.
CUBIN_SOURCE = Path("crates/gpuferry/tests/contract/kernels.cu")


def load_nvrtc() -> ctypes.CDLL:
    folder = Path(sysconfig.get_path("purelib"), "nvidia/cuda_nvrtc/lib")
    # NVRTC opens this one by its bare name, so it has to be loaded already.
    ctypes.CDLL(str(folder / "libnvrtc-builtins.so.12.0"))
    return ctypes.CDLL(str(folder / "libnvrtc.so.12"))


def fetch(nvrtc: ctypes.CDLL, program: ctypes.c_void_p, product: str) -> bytes:
    size = ctypes.c_size_t()
    nvrtc[f"nvrtcGet{product}Size"](program, ctypes.byref(size))
    text = ctypes.create_string_buffer(size.value)
    nvrtc[f"nvrtcGet{product}"](program, text)
    return text.raw if product == "CUBIN" else text.value


def compile_source(nvrtc: ctypes.CDLL, source: Path, product: str) -> bytes:
    program = ctypes.c_void_p()
    nvrtc.nvrtcCreateProgram(
        ctypes.byref(program), source.read_bytes(), source.name.encode(), 0, None, None
    )
    options = [b"--gpu-architecture=" + TARGETS[product], b"-Icrates/gpuferry-cli/include"]
    if nvrtc.nvrtcCompileProgram(program, 2, (ctypes.c_char_p * 2)(*options)) != 0:
        sys.exit(fetch(nvrtc, program, "ProgramLog").decode())
    return fetch(nvrtc, program, product)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--check", action="store_true", help="fail if any PTX is out of date")
    check = parser.parse_args().check
    nvrtc = load_nvrtc()
    # Whole programs are for nvcc.
    sources = sorted(Path("crates").rglob("*.cu"))
    jobs = [(source, "PTX") for source in sources if "int main(" not in source.read_text()]
    for source, product in [*jobs, (CUBIN_SOURCE, "CUBIN")]:
        code = compile_source(nvrtc, source, product)
        target = source.with_suffix(f".{product.lower()}")
        if not check:
            target.write_bytes(code)
        elif not target.exists() or target.read_bytes() != code:
            sys.exit(f"{target} is out of date; run scripts/build-ptx")


if __name__ == "__main__":
    main()
