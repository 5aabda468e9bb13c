"""`dtype=` converts as NumPy and ml_dtypes do, by every route."""

import itertools

import ml_dtypes
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import gpuferry
from gpuferry import to_device, to_device_async, to_host, to_host_async
from rig import MIB, assert_same, by_its_library, native, random, run_alone

BF16 = np.dtype(ml_dtypes.bfloat16)
TYPES = [*map(np.dtype, "?BHILbhilefd"), BF16]


def is_float(dtype):
    return dtype.kind == "f" or dtype == BF16


def expected_as(values, dtype):
    """`astype`, with what the manual promises where that is undefined."""
    values = native(values)
    with np.errstate(all="ignore"):
        if dtype == BF16 and values.dtype.itemsize > 2:
            # Not to depend on how ml_dtypes goes through float32. Rounding to odd is harmless.
            exact, single = values.astype(np.longdouble), values.astype("f4")
            bits = single.view("u4") - (abs(single) > abs(exact))
            values = np.asarray(bits | (single != exact)).view("f4")
        result = np.array(values.astype(dtype))
        if is_float(values.dtype) and dtype.kind in "iu":
            wide, limits = values.astype("f8"), np.iinfo(dtype)
            result[wide >= limits.max], result[wide <= limits.min] = limits.max, limits.min
            result[np.isnan(wide)] = 0
    return result


def assert_converted(actual, source, dtype):
    actual, expected = native(actual), expected_as(source, dtype)
    if is_float(dtype) and actual.dtype == dtype and actual.shape == expected.shape:
        # A NaN keeps its sign. Its payload is checked in Rust.
        with np.errstate(all="ignore"):
            actual, expected = (
                np.where(np.isnan(each), np.copysign(dtype.type("nan"), each), each).astype(dtype)
                for each in (actual, expected)
            )
    assert_same(actual, expected)


def every_route(values, dtype):
    yield to_host(to_device(values, dtype=dtype))
    yield to_host(to_device(values), dtype=dtype)
    yield to_host(values, dtype=dtype)


@pytest.mark.parametrize("old", [each for each in TYPES if each.itemsize == 2], ids=str)
def test_every_16_bit_value_becomes_every_type(old):
    values = np.tile(np.arange(1 << 16, dtype="u2"), 2).view(old)
    for new in TYPES:
        for result in every_route(values, new):
            assert_converted(result, values, new)


def near_ties(dtype, count):
    """Random values whose low bits are mostly all clear or all set, at any magnitude."""
    rng, bits = np.random.default_rng(1), 8 * dtype.itemsize
    word = np.dtype(f"u{dtype.itemsize}").type
    values, low = random(count, word), (word(1) << rng.integers(bits, size=count, dtype=word)) - 1
    values = (values & ~low) + rng.integers(-1, 2, count).astype(word)
    if dtype.kind == "f":
        # Half of them get exponents that a narrower type has too.
        with np.errstate(all="ignore"):
            fractions, _ = np.frexp(values[::2].view(dtype))
            scaled = np.ldexp(fractions, rng.integers(-152, 130, count // 2).astype("i4"))
        values[::2] = scaled.view(word)
    return values.view(dtype)


@pytest.mark.parametrize("old", [each for each in TYPES if each.itemsize != 2], ids=str)
def test_the_other_types_round_once_and_keep_subnormals(old):
    values = random(140_000, old) if old.itemsize == 1 else near_ties(old, 140_000)
    for new in TYPES:
        for result in every_route(values, new):
            assert_converted(result, values, new)


@st.composite
def laid_out(draw, shape, dtype):
    """An array of this shape with steps, in any order of axes and of bytes, and maybe unaligned."""
    if dtype != BF16 and draw(st.booleans()):
        dtype = dtype.newbyteorder()
    axes = draw(st.permutations(range(len(shape))))
    steps = [draw(st.sampled_from([1, 1, 2, -1])) for _ in shape]
    outer, skipped = [shape[axis] * abs(steps[axis]) for axis in axes], draw(st.integers(0, 1))
    memory = random(int(np.prod(outer)) * dtype.itemsize + skipped, seed=len(shape))
    memory &= 1 if dtype.kind == "b" else 255
    whole = memory[skipped:].view(dtype).reshape(outer).transpose(np.argsort(axes))
    return whole[(..., *(slice(None, None, step) for step in steps))], memory


@settings(max_examples=150)
@given(
    st.data(),
    st.sampled_from(TYPES),
    st.sampled_from(TYPES),
    st.sampled_from([(), (0, 3), (77,), (5, 3, 9), (300_000,), (700, 450), (40, 3000, 3)]),
)
def test_any_strides_and_byte_order(data, old, new, shape):
    source, _ = data.draw(laid_out(shape, old))
    assert_converted(to_host(to_device(source, dtype=new)), source, new)

    out, memory = data.draw(laid_out(shape, new))
    kept, before = out.copy(), memory.copy()
    to_host(to_device(source), out=out, dtype=new)
    assert_converted(out, source, new)
    out[...] = kept
    assert_same(memory, before)


@pytest.mark.parametrize(("old", "new"), [("f8", "f4"), ("u1", "f4"), ("i4", "f4")])
@pytest.mark.parametrize("is_pinned", [False, True])
def test_the_narrower_type_crosses_the_link(old, new, is_pinned):
    values = (gpuferry.pinned_empty if is_pinned else np.empty)(5 * MIB + 3, old)
    values[...] = random(len(values))
    with gpuferry.trace() as trace:
        on_device = to_device(values, dtype=new)
        back = to_host(on_device, out=np.empty_like(values), dtype=old)
        assert_same(to_host(on_device, dtype=old), values)
    assert_same(back, values)
    narrower = len(values) * min(np.dtype(old).itemsize, np.dtype(new).itemsize)
    moved = [sum(s.bytes for s in trace.spans if s.kind == kind) for kind in ("upload", "download")]
    assert moved == [narrower, 2 * narrower]
    assert_same(to_host(on_device), values.astype(new))


def batch(count):
    return {
        "x": [np.linspace(0, at, 50 + at) for at in range(count)],
        "ids": np.arange(9),
        "image": random((4, 300, 300), "u1").transpose(2, 0, 1),
        "z": random(3, "c8"),
        "name": "a",
    }


@pytest.mark.parametrize("count", [1, 100])
def test_a_mapping_converts_only_the_types_that_it_names(count, using):
    given, dtype = batch(count), {float: "float16", "uint8": np.float32}
    options = {"dtype": dtype, "using": using}
    results = [
        to_device(given, **options),
        to_device(given, order="K", keep_shared=True, **options),
        to_device_async(given, **options).result(),
        *gpuferry.prefetch([given], **options),
    ]
    for result in results:
        assert_same(by_its_library(result["x"][-1]), given["x"][-1].astype("f2"))
        assert_same(by_its_library(result["image"]), given["image"].astype("f4"))
        assert by_its_library(result["ids"]).tolist() == list(range(9)) and result["name"] == "a"
        assert_same(by_its_library(result["z"]), given["z"])


@pytest.mark.parametrize("snapshot", [False, True])
def test_downloads_take_a_mapping_too(snapshot):
    given, dtype = batch(9), {"f8": BF16, "u1": ">i4"}
    on_device = to_device(given)
    later = to_host_async(on_device, dtype=dtype, snapshot=snapshot)
    for result in to_host(on_device, dtype=dtype, order="K"), later.result():
        assert_converted(result["x"][3], given["x"][3], BF16)
        assert result["image"].dtype == ">i4" and np.array_equal(result["image"], given["image"])
        assert_same(result["ids"], given["ids"])


def test_pytorch_names_the_types_too(torch):
    values = torch.linspace(-3, 3, 100_000)
    on_device = to_device(values, dtype={torch.float32: torch.bfloat16}, using="torch")
    assert torch.equal(on_device.cpu(), values.bfloat16())
    assert torch.equal(
        to_host(on_device, dtype=torch.float32, using="torch"), values.bfloat16().float()
    )
    out = torch.zeros_like(on_device, dtype=torch.float64)[::2]
    to_device_async(values[:50_000], out=out, dtype=torch.float64).result()
    assert torch.equal(out.cpu(), values[:50_000].double())


def test_what_cannot_be_converted_is_refused_before_anything_is_written():
    values, out = np.ones(4), np.zeros(4, "f4")
    on_device = to_device(values)
    for call in (
        lambda **options: to_host(on_device, out=out, **options),
        lambda **options: to_device(values, out=to_device(out), **options),
    ):
        for options in {}, {"dtype": "f2"}, {"dtype": {"i8": "f4"}}:
            with pytest.raises(gpuferry.ArrayTypeError, match="out holds float32"):
                call(**options)
    calls = [to_device, to_host, to_device_async, to_host_async]
    wrong = ["c8", "U3", "nonsense", {float: None}, {np.floating: "f4"}, ml_dtypes.float8_e5m2]
    for call, dtype in itertools.product(calls, wrong):
        with pytest.raises(gpuferry.ArrayTypeError):
            call(values, dtype=dtype)
    with pytest.raises(gpuferry.ArrayTypeError, match=r"\['z'\].*convert complex64 to float32"):
        to_device(batch(1), dtype="f4")
    with pytest.raises(gpuferry.ArgumentError, match="both"):
        to_device(values, dtype={float: "f4", "f8": "f2"})
    assert not out.any()


def test_a_malformed_type_is_a_typed_error():
    with pytest.raises(gpuferry.ArrayTypeError, match="dtype is 'f4,,'"):
        to_device(np.ones(1), dtype="f4,,")


def test_subnormals_are_kept_while_the_process_flushes_them(torch):
    code = """
        import numpy as np, torch, gpuferry
        values = np.full(1 << 20, 1e-40)
        expected = values.astype("f4").tobytes()
        assert torch.set_flush_denormal(True)
        assert gpuferry.to_host(gpuferry.to_device(values, dtype="f4")).tobytes() == expected
        assert values.astype("f4").tobytes() == bytes(len(expected))
    """
    run_alone(code)
