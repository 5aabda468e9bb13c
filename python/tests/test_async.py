"""`to_device_async`, `to_host_async` and `Transfer`, on any device."""

import asyncio
import copy
import queue
import threading
import weakref

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import gpuferry
from gpuferry import to_device, to_device_async, to_host, to_host_async
from rig import KIB, MIB, assert_same, by_its_library, host_arrays, placed, random, run_alone, whole


def ended(transfer):
    """Without any help from this thread."""
    calls = queue.SimpleQueue()
    transfer.add_done_callback(calls.put)
    assert calls.get(timeout=60) is transfer and transfer.done()
    return transfer


@settings(max_examples=60)
@given(host_arrays(), st.data())
def test_any_array_goes_up_and_comes_down_anywhere(x, data):
    d = to_device_async(x).result()
    assert_same(to_host_async(d).result(), x)
    out, _ = data.draw(placed(x.shape, x.dtype))
    assert to_host_async(d, out=out, snapshot=data.draw(st.booleans())).result() is out
    assert_same(out, x)


@pytest.mark.parametrize("count", [0, 1, 3, 9, 100])
def test_a_pytree_ends_with_nobody_waiting(using, count):
    arrays = [whole((MIB // 9 if at == 2 else at, 9), at)[:, ::2] for at in range(count)]
    tree = {"arrays": list(arrays), "pair": (whole(()),)}
    transfer = to_device_async(tree, using=using)
    tree["arrays"].clear()
    d = ended(transfer).result()
    assert transfer.result() is d and transfer.result_in_stream_order() is d
    back = ended(to_host_async(d)).result()
    assert_same(back["pair"][0], whole(()))
    for array, on_device, result in zip(arrays, d["arrays"], back["arrays"], strict=True):
        assert_same(by_its_library(on_device), array)
        assert_same(result, array)


def test_an_upload_fills_out():
    x, out = [random(3 * MIB), random(9, seed=1)], to_device([random(3 * MIB) * 0, random(9)])
    assert to_device_async(x, out=out, stream=gpuferry.Stream("high")).result() is out
    for result, expected in zip(to_host(out), x, strict=True):
        assert_same(result, expected)


@pytest.mark.parametrize("size", [4 * KIB, 32 * MIB])
def test_a_download_has_the_values_as_of_the_call(size):
    versions = [random(size, seed=seed) for seed in range(4)]
    d, transfers = to_device(versions[0]), []
    for later in versions[1:]:
        transfers.append(to_host_async(d))
        to_device(later, out=d)
    for transfer, expected in zip(transfers, versions, strict=False):
        assert_same(transfer.result(), expected)


def test_it_keeps_its_arrays_until_the_end_and_no_longer():
    x, out = random(32 * MIB), to_device(np.zeros(32 * MIB, "u1"))
    source = x.copy()
    alive = weakref.ref(source)
    to_device_async(source, out=out)
    del source
    out.device.synchronize()
    assert_same(to_host(out), x)
    gpuferry.trim()
    assert alive() is None


def test_a_result_is_freed_as_soon_as_it_is_dropped():
    d = to_device(random(KIB))
    for _ in range(200):
        alive = weakref.ref(to_host_async(d).result())
        assert alive() is None


def test_it_is_awaited_while_the_loop_goes_on():
    async def round_trip(x):
        return await to_host_async(await to_device_async(x))

    async def main(arrays):
        cancelled = asyncio.ensure_future(transfer := to_device_async(arrays[0]))
        await asyncio.sleep(0)
        cancelled.cancel()
        return [to_host(await transfer), *await asyncio.gather(*map(round_trip, arrays[1:]))]

    arrays = [random(size, seed=size) for size in (32 * MIB, 0, 9, MIB, 9 * MIB)]
    for result, expected in zip(asyncio.run(main(arrays)), arrays, strict=True):
        assert_same(result, expected)


def test_a_timeout_leaves_it_running():
    x, timeouts = random(64 * MIB), 0
    for transfer in [to_device_async(x) for _ in range(3)]:
        try:
            transfer.result(timeout=0)
        except TimeoutError as error:
            assert isinstance(error, gpuferry.TransferTimeoutError) and "0 s" in str(error)
            timeouts += 1
    assert timeouts > 0
    assert_same(to_host(transfer.result(timeout=60)), x)


def test_callbacks_run_in_order_and_may_copy_or_raise():
    x, seen = random(32 * MIB), []
    with pytest.warns(gpuferry.TransferWarning, match="ZeroDivisionError"):
        transfer = to_device_async(x)
        transfer.add_done_callback(lambda _: seen.append("first"))
        transfer.add_done_callback(lambda _: 1 / 0)
        transfer.add_done_callback(lambda it: seen.append(to_host_async(it.result()).result()))
        ended(transfer)
    assert seen[0] == "first"
    assert_same(seen[1], x)
    transfer = to_device_async(x)
    transfer.result()
    transfer.add_done_callback(lambda _: seen.append(threading.current_thread()))
    assert seen[2] is threading.current_thread()


def test_many_transfers_keep_to_the_budget_and_are_collected_in_any_order(own_device):
    device, generator = own_device(pinned_budget=8 * MIB), np.random.default_rng(0)
    arrays = [random(int(size), seed=size) for size in generator.integers(1, MIB, 150)]
    pending = [(to_device_async(x), to_host_async(to_device(x))) for x in arrays]
    for at in generator.permutation(len(arrays)):
        assert_same(pending[at][1].result(), arrays[at])
        assert_same(to_host(pending[at][0].result()), arrays[at])
        stats = device.memory_stats()
        assert stats.pinned_in_use + stats.pinned_idle + stats.staging_pinned <= 8 * MIB


def test_bad_arguments_are_refused_at_the_call():
    d = to_device(np.ones(9))
    transfer = to_host_async(d)
    for error, call in [
        (gpuferry.ArrayTypeError, lambda: to_device_async("text")),
        (gpuferry.ArrayTypeError, lambda: to_device_async(np.ones(9, "f4"), out=d)),
        (gpuferry.ArgumentError, lambda: to_host_async(d, out=np.ones(8))),
        (gpuferry.ArgumentError, lambda: to_device_async(np.ones(1), using="other")),
        (gpuferry.ArgumentError, lambda: transfer.result("soon")),
        (gpuferry.ArgumentError, lambda: transfer.result(float("nan"))),
        (gpuferry.ArgumentError, lambda: transfer.add_done_callback(None)),
        (TypeError, lambda: copy.deepcopy(transfer)),
    ]:
        with pytest.raises(error):
            call()
    assert (transfer.result() == 1).all()


def test_an_exit_finishes_pending_transfers_and_their_callbacks(tmp_path):
    printed = run_alone(f"""
        x = np.arange(1 << 22)
        out = np.memmap({str(tmp_path / "out")!r}, x.dtype, "w+", shape=x.shape)
        kept = [gpuferry.to_device_async(x) for _ in range(9)]
        gpuferry.to_host_async(gpuferry.to_device(x), out=out).add_done_callback(print)
    """)
    assert printed == ("<gpuferry.Transfer, done>\n", "")
    assert_same(np.fromfile(tmp_path / "out", int), np.arange(1 << 22))


def test_an_exit_follows_a_chain_of_callbacks_but_not_for_ever():
    printed, _ = run_alone("""
        def again(_=None):
            print(end=".", flush=True)
            gpuferry.to_device_async(np.ones(1 << 22)).add_done_callback(again)
        again()
    """)
    assert len(printed) > 9


def test_a_child_of_multiprocessing_finishes_its_transfers(tmp_path):
    run_alone(f"""
        import multiprocessing
        out = np.memmap({str(tmp_path / "out")!r}, int, "w+", shape=1 << 22)

        def save():
            gpuferry.to_host_async(gpuferry.to_device(np.arange(1 << 22)), out=out)

        child = multiprocessing.get_context("fork").Process(target=save)
        child.start(), child.join()
        assert (out == np.arange(1 << 22)).all()
    """)


def test_a_callback_that_blocks_holds_up_no_await():
    async def upload():
        return await asyncio.wait_for(asyncio.ensure_future(to_device_async(x)), 30)

    x, go_on, main = random(32 * MIB), threading.Event(), threading.current_thread()
    blocking = to_device_async(x)
    blocking.add_done_callback(lambda _: threading.current_thread() is main or go_on.wait(60))
    try:
        assert_same(to_host(asyncio.run(upload())), x)
    finally:
        go_on.set()


def test_a_forked_child_is_refused_its_parents_transfers_and_starts_its_own():
    run_alone("""
        import os, warnings
        warnings.simplefilter("ignore", DeprecationWarning)
        x = np.arange(1 << 22)
        transfers = [gpuferry.to_device_async(x) for _ in range(9)]
        if os.fork() == 0:
            try:
                transfers[-1].result()
                os._exit(1)
            except gpuferry.ForkError:
                del transfers
            assert (gpuferry.to_host(gpuferry.to_device_async(x, device="cpu").result()) == x).all()
        else:
            assert os.wait()[1] == 0 and (gpuferry.to_host(transfers[-1].result()) == x).all()
    """)


def test_importing_starts_no_thread_and_no_pytorch():
    run_alone("""
        import sys, threading
        gpuferry.to_host(gpuferry.to_device(np.ones(9)))
        assert "torch" not in sys.modules and threading.active_count() == 1
    """)
