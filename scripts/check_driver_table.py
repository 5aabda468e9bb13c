"""Checks the tables of the CUDA backend against NVIDIA's headers from scripts/requirements.txt.

Each signature, struct and constant becomes assertions, which the C compiler checks against the
oldest cuda.h that we support, and against a new one.
"""

import re
import subprocess
import sys
import sysconfig
from collections.abc import Iterator
from pathlib import Path

BACKEND = Path(__file__).parents[1] / "crates/gpuferry/src/backend/cuda"
TABLE, NVRTC_TABLE = ((BACKEND / name).read_text() for name in ["table.rs", "nvrtc.rs"])
WRAPPERS = (BACKEND.parents[3] / "gpuferry-preload/src/entry_points.rs").read_text()
NVIDIA = Path(sysconfig.get_path("purelib"), "nvidia")
OLDEST, NEWEST = NVIDIA / "cuda_runtime/include", NVIDIA / "cu13/include"

SIZES = {"u8": 1, "c_char": 1, "c_int": 4, "c_uint": 4, "f32": 4, "Status": 4}
SIZES |= {"usize": 8, "Handle": 8}
# The first prefix that one of our constants has gives way to the header's.
PREFIXES = {
    "SUCCESS": "CUDA_SUCCESS",
    "ALREADY_": "CUDA_ERROR_HOST_MEMORY_ALREADY_",
    "CAPTURE_MODE_": "CU_STREAM_CAPTURE_MODE_",
    "CAPTURE_": "CUDA_ERROR_STREAM_CAPTURE_",
    "DEVICE_": "CU_DEVICE_ATTRIBUTE_",
    "HOST_REGISTER_": "CU_MEMHOSTREGISTER_",
    "POINTER_": "CU_POINTER_ATTRIBUTE_",
    "MEMORY_TYPE_": "CU_MEMORYTYPE_",
    "POOL_": "CU_MEMPOOL_ATTR_",
    "FUNCTION_": "CU_FUNC_ATTRIBUTE_",
    "ALLOCATION_": "CU_MEM_ALLOCATION_TYPE_",
    "LOCATION_": "CU_MEM_LOCATION_TYPE_",
    "STREAM_": "CU_STREAM_",
    "EVENT_": "CU_EVENT_",
    "JIT_": "CU_JIT_",
    "": "CUDA_ERROR_",
}
# The header doesn't say of these that the context is lost; table.rs says why we assume it.
ASSUMED_STICKY = {4, 214, 220, 709}


def both_sides(fields: str) -> list[str]:
    names = fields.split()
    return [name.replace("*", side) for side in ["src", "dst"] for name in names]


# The header's struct for each of ours, and its field for each of our scalars, in their order.
STRUCTS = {
    "PoolProperties": (
        "CUmemPoolProps",
        ["allocType", "handleTypes", "location.type", "location.id", "win32SecurityAttributes"],
    ),
    "Copy2D": (
        "CUDA_MEMCPY2D",
        [
            *both_sides("*XInBytes *Y *MemoryType *Host *Device *Array *Pitch"),
            "WidthInBytes",
            "Height",
        ],
    ),
    "Copy3D": (
        "CUDA_MEMCPY3D",
        [
            *both_sides("*XInBytes *Y *Z *LOD *MemoryType *Host *Device *Array - *Pitch *Height"),
            *["WidthInBytes", "Height", "Depth"],
        ],
    ),
}


def scalars(kind: str) -> list[int]:
    """The sizes of a type's scalars. Each of our structs starts and ends on an aligned one."""
    if array := re.fullmatch(r"\[(\w+); (\d+)\]", kind):
        return scalars(array[1]) * int(array[2])
    if struct := re.search(rf"#\[repr\(C\)\]\npub\(super\) struct {kind} {{(.*?)}}", TABLE, re.S):
        return [size for field in re.findall(r": (.+),", struct[1]) for size in scalars(field)]
    return [SIZES[kind]]


def lay_out(kind: str) -> tuple[list[tuple[int, int]], int]:
    """The offsets and sizes of the scalars, and the size of the whole."""
    places, end = [], 0
    for size in scalars(kind):
        places.append((end + -end % size, size))
        end = sum(places[-1])
    return places, end


def struct_claims() -> Iterator[tuple[str, str]]:
    for ours, (theirs, fields) in STRUCTS.items():
        places, size = lay_out(ours)
        yield f"sizeof({theirs}) == {size}", f"the size of {ours}"
        for field, (offset, size) in zip(fields, places, strict=False):
            if field != "-":
                claim = f"offsetof({theirs}, {field}) == {offset}"
                yield f"{claim} && sizeof((({theirs}*)0)->{field}) == {size}", f"{ours} at {field}"


def constant_claims() -> Iterator[tuple[str, str]]:
    for name, value in re.findall(r"const (\w+): (?:Status|c_u?int) = (\d+);", TABLE):
        prefix = next(prefix for prefix in PREFIXES if name.startswith(prefix))
        yield f"{PREFIXES[prefix]}{name.removeprefix(prefix)} == {value}", name


def parameter_claim(ours: str, theirs: str) -> str:
    is_a = f"__builtin_classify_type(*({theirs}*)0)"
    if ours.startswith("unsafe extern"):
        callback = "void (*)(CUstream, CUresult, void*)"
        return f"__builtin_types_compatible_p({theirs}, {callback})"
    if pointer := re.fullmatch(r"\*(?:mut|const) (.+)", ours):
        target = pointer[1]
        if target == "c_void":
            return f"{is_a} == POINTER"
        size = 8 if target.startswith("*") else lay_out(target)[1]
        is_real = f"(__builtin_classify_type(**({theirs}*)0) == REAL) == {int(target == 'f32')}"
        return f"{is_a} == POINTER && sizeof(**({theirs}*)0) == {size} && {is_real}"
    return f"sizeof({theirs}) == {SIZES[ours]} && {is_a} != REAL && {is_a} != RECORD"


def signature_claims(entries: str, header: str) -> Iterator[tuple[str, str]]:
    declared = dict(re.findall(r"(?:CUresult|nvrtcResult)\s+(\w+)\(([^;]*)\);", header))
    for name, listed in re.findall(r"^    (\w+)\((.*)\);", entries, re.M):
        if name not in declared:
            yield "0", f"there is no {name}"
            continue
        ours = re.findall(r'unsafe extern "C" fn\(.*?\)|[^, ][^,]*', listed)
        theirs = [re.sub(r"\w+$", "", each.strip()) for each in declared[name].split(",")]
        theirs = [each for each in theirs if each]
        yield f"{len(ours)} == {len(theirs)}", f"the number of parameters of {name}"
        for index, pair in enumerate(zip(ours, theirs, strict=False)):
            yield parameter_claim(*pair), f"parameter {index} of {name}"


def version_claims(optional: str) -> Iterator[tuple[str, str]]:
    typedefs = (NEWEST / "cudaTypedefs.h").read_text()
    for major, minor, name in re.findall(r"// CUDA (\d+)\.(\d) and later.\n +(\w+)", optional):
        since = min(map(int, re.findall(rf"PFN_{name}_v(\d+)\)", typedefs)))
        yield f"{since} == {major}0{minor}0", f"the first version with {name}"


def sticky_claims(folder: Path) -> Iterator[tuple[str, str]]:
    listed = TABLE.split("const STICKY")[1].split(";")[0]
    sticky, documented = set(map(int, re.findall(r"\d+", listed))), set()
    codes = re.findall(
        r"/\*\*((?:(?!\*/).)*)\*/\s*CUDA_ERROR_\w+\s*= (\d+)", (folder / "cuda.h").read_text(), re.S
    )
    for comment, code in codes:
        words = " ".join(comment.replace("*", " ").split())
        if "terminated and relaunched" in words or "context cannot be used" in words:
            documented.add(int(code))
            yield (
                str(int(int(code) in sticky)),
                f"code {code} ends the context, and is not in STICKY",
            )
    for code in sticky - documented - ASSUMED_STICKY if folder == NEWEST else []:
        yield "0", f"code {code} is in STICKY for no stated reason"


def compile_c(folder: Path, source: str, *flags: str) -> str:
    line = ["cc", f"-I{folder}", "-w", *flags, "-x", "c", "-"]
    ended = subprocess.run(line, input=source, capture_output=True, text=True)
    if ended.returncode != 0:
        errors = [each for each in ended.stderr.splitlines() if "error" in each]
        sys.exit("\n".join([f"The table disagrees with {folder}:", *errors]))
    return ended.stdout


def check(folder: Path, include: str, entries: str, claims: list[tuple[str, str]]) -> int:
    claims = [*claims, *signature_claims(entries, compile_c(folder, include, "-E", "-P"))]
    lines = [include, "#include <stddef.h>", "enum { POINTER = 5, REAL = 8, RECORD = 12 };"]
    lines += [f'_Static_assert({claim}, "{what}");' for claim, what in claims]
    compile_c(folder, "\n".join(lines), "-fsyntax-only")
    return len(claims)


def wrapped_entries() -> Iterator[str]:
    """The functions that `gpuferry exec` wraps, in the form of the backend's table."""
    for names, listed in re.findall(r"^ +(cu\w+(?: \| \w+)?)\((.*?)\)\s+=>", WRAPPERS, re.M):
        kinds = re.sub(r"\w+: ", "", listed).replace("LaunchConfig", "c_void")
        yield from (f"    {name}({kinds});\n" for name in names.split(" | "))


def main() -> None:
    required, optional = TABLE.split("entry_points!(Driver")[1].split("} optional {")
    shared = [*constant_claims(), *struct_claims()]
    # The new header has replaced some symbols by later versions, and declares the old ones thus.
    with_old_symbols = "#define __CUDA_API_VERSION_INTERNAL\n#include <cuda.h>"
    newer = [*shared, *sticky_claims(NEWEST), *version_claims(optional)]
    newer += [("offsetof(CUlaunchConfig, hStream) == 32", "the stream in LaunchConfig")]
    counts = [
        check(OLDEST, "#include <cuda.h>", required, [*shared, *sticky_claims(OLDEST)]),
        check(NEWEST, with_old_symbols, "".join([required, optional, *wrapped_entries()]), newer),
        check(
            NVIDIA / "cuda_nvrtc/include",
            "#include <nvrtc.h>",
            NVRTC_TABLE.split("} optional")[0],
            [],
        ),
    ]
    print(f"{sum(counts)} claims about the driver and NVRTC hold")


if __name__ == "__main__":
    main()
