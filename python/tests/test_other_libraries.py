"""What PyTorch and CuPy may do to the GPU around our calls: contexts, streams and memory."""

import types

import pytest

import gpuferry
from gpuferry import to_device, to_host
from rig import MIB, RACE_SIZES, assert_same, run_alone, stall, whole

pytestmark = pytest.mark.gpu


@pytest.mark.parametrize("size", RACE_SIZES)
@pytest.mark.parametrize("on_side_stream", [False, True])
def test_an_interface_that_names_no_stream_comes_after_all_work(torch, size, on_side_stream):
    t = torch.zeros(size, dtype=torch.uint8, device="cuda")
    interface = {"version": 2, "typestr": "|u1", "shape": (size,), "data": (t.data_ptr(), False)}
    old = types.SimpleNamespace(__cuda_array_interface__=interface)
    to_host(old), t.fill_(0), torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream() if on_side_stream else None):
        stall()
        t.fill_(7)
    assert (to_host(old) == 7).all()


def test_a_green_contexts_streams_are_followed(torch):
    pytest.importorskip("torch.cuda.green_contexts")
    run_alone("""
        import pytest, torch
        from torch.cuda.green_contexts import GreenContext

        def check(stream=None):
            for size in 4 << 10, 1 << 20, 64 << 20:
                t = torch.zeros((size // 64, 64), dtype=torch.uint8, device="cuda")
                x = np.random.default_rng(size).integers(0, 99, t.shape, "u1")
                for value, call in enumerate([
                    lambda: gpuferry.to_host(t, stream=stream),
                    lambda: gpuferry.to_host(t.T),
                    lambda: gpuferry.to_host_async([t, t]).result()[1],
                    lambda: gpuferry.to_host(gpuferry.to_device(x * 0, using="torch") + t),
                    lambda: gpuferry.map_chunks(lambda c: c + t[0], x, using="torch") - x,
                ], 1):
                    torch.cuda._sleep(100_000_000)
                    t.fill_(value)
                    assert (call() == value).all(), (size, value)
                torch.cuda._sleep(100_000_000)
                t.fill_(0)
                assert (gpuferry.to_device(x, out=t).cpu().numpy() == x).all()

        gpuferry.to_host(torch.ones(1, device="cuda"))
        green = GreenContext.create(16, 0)
        with torch.cuda.stream(stream := green.Stream()):
            check(stream)
        green.set_context()
        check()
        with pytest.raises(ValueError, match="per-thread default stream of a green context"):
            gpuferry.to_device(np.ones(1), stream=2)
        green.pop_context()
        check()
    """)


def test_a_function_may_free_the_cupy_stream_that_was_current(cupy):
    run_alone("""
        import cupy

        def switch(chunk):
            result = chunk + 1
            done = cupy.cuda.get_current_stream().record()
            cupy.cuda.Stream(non_blocking=True).use().wait_event(done)
            return result * 2

        x = np.arange(1 << 22, dtype="i4")
        for out in None, np.empty_like(x):
            cupy.cuda.Stream().use()
            result = gpuferry.map_chunks(switch, x, out=out, chunk=1 << 17, using="cupy")
            assert (result == 2 * x + 2).all()
    """)


@pytest.mark.fills_gpu
def test_memory_that_is_idle_in_any_cache_serves_every_call(torch, cupy):
    run_alone("""
        import contextlib, cupy, tempfile, torch
        x, folder = np.arange(1 << 25, dtype="i4"), tempfile.TemporaryDirectory()
        gpuferry.save(f"{folder.name}/x.safetensors", {"x": x})

        def fill(allocate):
            held = []
            for size in 16 << 30, 1 << 30, 1 << 26, 1 << 21:
                with contextlib.suppress(torch.OutOfMemoryError, MemoryError):
                    while True:
                        held.append(allocate(size))

        def check(using):
            yield next(gpuferry.prefetch([x], using=using))
            yield gpuferry.to_device([x] * 5, using=using)[4]
            yield gpuferry.to_device_async([x] * 5, using=using).result()[4]
            yield gpuferry.map_chunks(lambda c: c, x, using=using, out=x * 0, chunk=1 << 23)
            yield gpuferry.load(folder.name, using=using)["x"]
            yield gpuferry.to_device(x, using=using)

        for using, allocate in [
            ("torch", lambda size: torch.empty(size, dtype=torch.uint8, device="cuda")),
            ("torch", cupy.cuda.alloc),
        ]:
            results = check(using)
            for _ in range(6):
                gpuferry.trim()
                torch.cuda.empty_cache()
                fill(allocate)
                assert (gpuferry.to_host(next(results)) == x).all()
    """)


def test_a_large_upload_for_a_busy_library_keeps_its_priority(torch, monkeypatch):
    monkeypatch.setattr("gpuferry._library._MOST_BOUNCED_BYTES", MIB)
    x, urgent, copy, levels = whole(MIB), gpuferry.Stream("high"), gpuferry._native.copy, []
    monkeypatch.setattr(
        gpuferry._native, "copy", lambda on, *rest: levels.append(on.priority) or copy(on, *rest)
    )
    stall()
    assert_same(to_device(x, using="torch", stream=urgent).cpu().numpy(), x)
    assert levels == [urgent.priority] and urgent.priority < 0
