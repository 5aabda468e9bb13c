"""Other libraries' pending work, on a GPU. Each case first stalls the stream in question."""

import gc
import threading

import numpy as np
import pytest

import gpuferry
from gpuferry import map_chunks, prefetch, to_device, to_device_async, to_host, to_host_async
from rig import MIB, RACE_SIZES, by_its_library, stall

pytestmark = [pytest.mark.gpu, pytest.mark.usefixtures("torch")]
sizes = pytest.mark.parametrize("size", RACE_SIZES)


class Peer:
    """A library with one of its kinds of stream current."""

    def __init__(self, name, module, handle):
        self.name, self.module, self.handle = name, module, handle

    def full(self, size, value):
        if self.name == "torch":
            return self.module.full((size,), value, dtype=self.module.uint8, device="cuda")
        return self.module.full(size, value, "u1")

    def stall(self, seconds=0.1):
        return stall(self.handle, seconds)


@pytest.fixture(params=["torch", "torch side", "cupy", "cupy blocking", "cupy side"])
def peer(request, torch, cupy):
    name, _, kind = request.param.partition(" ")
    if name == "torch":
        stream = torch.cuda.Stream() if kind else torch.cuda.default_stream()
        current, found = torch.cuda.stream(stream), Peer(name, torch, stream.cuda_stream)
    else:
        current = cupy.cuda.Stream(non_blocking=kind == "side") if kind else cupy.cuda.Stream.null
        found = Peer(name, cupy, current.ptr)
    with current:
        # A kernel's first use loads it, which waits for the whole GPU.
        warm = found.full(9, 1)
        warm += warm + 1
        found.stall(0)
        torch.cuda.synchronize()
        yield found
        torch.cuda.synchronize()


class OnlyDlpack:
    def __init__(self, array):
        self.__dlpack__, self.__dlpack_device__ = array.__dlpack__, array.__dlpack_device__


class OnlyInterface:
    def __init__(self, array, stream):
        self.array = array
        self.__cuda_array_interface__ = {**array.__cuda_array_interface__, "stream": stream}


def holds(array, value):
    return bool((by_its_library(array) == value).all())


@sizes
def test_a_download_waits_for_its_producer(peer, size):
    d, stream = peer.full(size, 0), gpuferry.Stream()
    forms = [
        (d, None),
        (d, stream),
        (OnlyDlpack(d), None),
        (OnlyInterface(d, peer.handle or 1), None),
    ]
    for value, (source, on) in enumerate(forms, 1):
        peer.stall()
        d += 1
        assert holds(to_host(source, stream=on), value)


@pytest.mark.parametrize("stream", [None, 0, 1, 2, "ours", "theirs"])
def test_dlpack_from_a_stalled_producer_on_each_stream(cupy, stream):
    theirs = cupy.cuda.Stream(non_blocking=True)
    stream = {"ours": gpuferry.Stream("high"), "theirs": theirs}.get(stream, stream)
    with cupy.cuda.Stream(non_blocking=True) as producer:
        d = cupy.zeros(MIB, "u1")
        d += 1
        stall(producer.ptr)
        d += 6
        assert holds(to_host(OnlyDlpack(d), stream=stream), 7)


@pytest.mark.parametrize("stream", [None, -1, 1, 2, "handle"])
def test_an_export_is_ready_on_each_stream_and_adds_no_wait(torch, stream):
    side, consumer = gpuferry.Stream(), gpuferry.Stream()
    end = stall(side.handle)
    d = to_device(np.full(MIB, 7, "u1"), stream=side)
    capsule = d.__dlpack__(stream=consumer.handle if stream == "handle" else stream)
    assert consumer.is_idle()
    assert holds(torch.from_dlpack(capsule), 7)
    assert not end.query()
    end.synchronize()


def test_a_blocking_stream_takes_its_turn_with_the_legacy_one(cupy):
    d = cupy.zeros(8 * MIB, "u1")
    for value, stream in enumerate([None, gpuferry.Stream()], 1):
        stall(0)
        d += 1
        with cupy.cuda.Stream():
            assert holds(to_host(d, stream=stream), value)


@sizes
def test_an_upload_into_out_waits_for_its_readers(peer, size):
    d = peer.full(size, 1)
    peer.stall()
    read = d + 1
    to_device(np.full(size, 9, "u1"), out=d)
    assert holds(read, 2) and holds(d, 9)


@sizes
def test_a_new_array_neither_waits_nor_overwrites_memory_in_use(peer, size):
    x, old, total = np.full(size, 9, "u1"), peer.full(size, 1), peer.full(size, 0)
    end = peer.stall(0.3)
    total += old
    del old
    new = to_device(x, using=peer.name)
    assert not end.query()
    x[:] = 0
    to_device(x)
    assert holds(total, 1) and holds(new, 9)


@sizes
def test_an_asynchronous_download_lies_between_earlier_and_later_work(peer, size):
    d = peer.full(size, 0)
    tree = [d, d[::2], OnlyDlpack(d), OnlyInterface(d, peer.handle or 1), *[d[:9]] * 5]
    # Making a stream, and collecting garbage, may take longer than the stall.
    side = gpuferry.Stream()
    to_host_async(tree, stream=side).result(), to_host_async(d).result(), gc.collect()
    end = peer.stall(0.3)
    d += 1
    transfers = [to_host_async(d), to_host_async(tree, stream=side)]
    d += 1
    in_place = to_host_async(d, snapshot=False)
    have_ended = [end.query(), *(each.done() for each in [in_place, *transfers])]
    assert holds(in_place.result(), 2) and holds(transfers[0].result(), 1)
    assert all(holds(each, 1) for each in transfers[1].result())
    assert have_ended == [False] * 4


@sizes
def test_an_asynchronous_upload_waits_for_readers_but_the_host_does_not(peer, size):
    x, d, old = np.full(size, 9, "u1"), peer.full(size, 1), peer.full(size, 1)
    read = d + old
    to_device_async(x, using=peer.name).result()
    end = peer.stall(0.3)
    read += d
    read += old
    del old
    into_out, new = to_device_async(x, out=d), to_device_async(x, using=peer.name)
    new = new.result()
    assert not (end.query() or into_out.done())
    assert holds(new, 9) and holds(into_out.result(), 9) and holds(read, 4)


@pytest.mark.parametrize("form", ["out", "new", "shared"])
def test_a_pinned_upload_is_taken_in_stream_order(peer, form):
    x, total = gpuferry.pinned_empty(256 * MIB, "u1"), peer.full(256 * MIB, 0)
    settings = {"out": {"out": total + total}, "new": {"using": peer.name}, "shared": {}}[form]
    x[:] = 0
    # These fill the allocators' caches, as a cudaMalloc can take longer than an upload.
    for transfer in [to_device_async(x, **settings) for _ in range(21)]:
        transfer.result()
    del transfer
    x[:] = 7
    # These keep the link busy for longer than the host needs.
    ahead = [to_device_async(x, **settings) for _ in range(20)]
    d = ahead[-1].result_in_stream_order()
    total += peer.module.from_dlpack(d) if form == "shared" else d
    assert not ahead[-1].done()
    assert holds(total, 7)
    gpuferry.get_device().synchronize()


def test_a_result_that_is_taken_on_another_stream_outlasts_its_kernels(torch):
    ones, nines, side = np.ones(8 * MIB, "u1"), np.full(8 * MIB, 9, "u1"), torch.cuda.Stream()
    total = torch.zeros(8 * MIB, dtype=torch.uint8, device="cuda")
    total += total
    with torch.cuda.stream(side):
        transfer = to_device_async(ones, using="torch")
    d = transfer.result()
    stall()
    total += d
    del d, transfer
    with torch.cuda.stream(side):
        to_device_async(nines, using="torch").result()
    assert holds(total, 1)


@pytest.mark.fills_gpu
def test_a_download_with_no_room_for_a_snapshot_waits_instead(torch):
    d = torch.ones(512 * MIB, dtype=torch.uint8, device="cuda")
    d += 1
    gpuferry.trim(), torch.cuda.empty_cache()
    rest = torch.empty(torch.cuda.mem_get_info()[0] - 256 * MIB, dtype=torch.uint8, device="cuda")
    transfer = to_host_async(d)
    d += 1
    del rest
    torch.cuda.empty_cache()
    assert holds(transfer.result(), 2)


def test_a_new_array_is_ready_on_the_stream_that_was_named(peer):
    stream = gpuferry.Stream()
    end = peer.stall()
    to_device(np.ones(MIB), using=peer.name, stream=stream)
    stream.synchronize()
    assert end.query()


@sizes
def test_an_export_outlasts_its_consumers_kernel(peer, size):
    shared, total = peer.module.from_dlpack(to_device(np.ones(size, "u1"))), peer.full(size, 0)
    nines = np.full(size, 9, "u1")
    end = peer.stall(0.3)
    total += shared
    del shared
    successors = [to_device(nines) for _ in range(3)]
    assert not end.query()
    assert holds(total, 1) and holds(successors[0], 9)


def test_a_device_array_is_read_after_the_writes_of_those_who_share_it(peer):
    d = to_device(np.ones(MIB, "u1"))
    shared = peer.module.from_dlpack(d)
    peer.stall()
    shared += 1
    assert holds(to_host(d), 2)


@pytest.mark.parametrize("size", RACE_SIZES[1:])
def test_a_pinned_result_outlasts_another_librarys_copy(torch, size):
    ones, nines = to_device([np.ones(size, "u1"), np.full(size, 9, "u1")])
    result = to_host(ones)
    # Until PyTorch has started CUDA, it calls no memory pinned.
    torch.cuda.init()
    assert torch.from_numpy(result).is_pinned()
    end = stall(seconds=0.4)
    copied = torch.from_numpy(result).cuda(non_blocking=True)
    del result
    successors = [to_host(nines) for _ in range(3)]
    assert not end.query()
    assert holds(copied, 1) and holds(successors[0], 9)


def test_a_result_that_its_owner_deletes_still_arrives(peer):
    def late(x):
        peer.stall(0.02)
        return x + 1

    x = np.arange(12, dtype="u1").repeat(MIB).reshape(12, MIB)
    assert np.array_equal(map_chunks(late, x, chunk=1, using=peer.name), x + 1)


def test_chunks_come_after_the_streams_earlier_work(peer):
    offset, x = peer.full(1, 0), np.ones(8 * MIB, "u1")
    peer.stall()
    offset += 5
    assert holds(map_chunks(lambda x: x + offset, x, out=x, using=peer.name), 6)


def test_a_reused_result_is_read_before_it_is_written_again(peer):
    reused = peer.full(MIB, 0)

    def through_reused(x):
        peer.stall(0.01)
        reused[:] = x if hasattr(x, "sum") else peer.module.from_dlpack(x)
        return reused

    x = np.arange(8, dtype="u1").repeat(MIB)
    for using in (None, peer.name):
        assert np.array_equal(map_chunks(through_reused, x, chunk=MIB, using=using), x)


@pytest.mark.parametrize("count", [1, 3])
def test_an_exception_leaves_nothing_running(peer, count):
    ends = []

    def fail_late(x):
        ends.append(peer.stall())
        if len(ends) == count:
            raise KeyError("as the test asked")
        return x

    with pytest.raises(KeyError):
        map_chunks(fail_late, np.ones(8 * MIB, "u1"), chunk=MIB, using=peer.name)
    assert ends[-1].query()


def test_batches_outlast_the_kernels_that_read_them(peer):
    for using in (None, peer.name):
        total = peer.full(8 * MIB, 0)
        peer.stall(0.3)
        for batch in prefetch((np.full(8 * MIB, at, "u1") for at in range(10)), using=using):
            total += batch if using else peer.module.from_dlpack(batch)
        assert holds(total, 45)


@pytest.mark.parametrize(("using", "most"), [("torch", 1536 * MIB), (None, 2560 * MIB)])
def test_uploads_run_only_so_far_ahead_of_a_busy_stream(torch, own_device, using, most):
    device, x = own_device(), gpuferry.pinned_empty(128 * MIB, "u1")
    end, peak = stall(seconds=0.5), 0
    for _ in range(30):
        torch.from_dlpack(to_device(x, using=using))
        peak = max(peak, device.memory_stats().device_in_use)
    assert end.query() and 512 * MIB < peak <= most


def test_fn_may_leave_another_stream_current(torch):
    def elsewhere(x):
        result = x + 1
        torch.cuda.set_stream(torch.cuda.Stream())
        torch.cuda.current_stream().wait_stream(used[-1])
        used.append(torch.cuda.current_stream())
        return result

    x = gpuferry.pinned_empty((8, 32 * MIB), "u1")
    x[:] = np.arange(8, dtype="u1")[:, None]
    with torch.cuda.stream(torch.cuda.Stream()):
        used = [torch.cuda.current_stream()]
        assert np.array_equal(map_chunks(elsewhere, x, chunk=1, using="torch"), x + 1)


def test_a_reduction_may_leave_a_slower_stream_current(torch):
    def first_value(x):
        slow.wait_stream(torch.cuda.current_stream())
        torch.cuda.set_stream(slow)
        stall(seconds=0.02)
        return x.flatten()[:1].long()

    x, slow = gpuferry.pinned_empty((16, MIB), "u1"), torch.cuda.Stream()
    x[:] = np.arange(16, dtype="u1")[:, None]
    with torch.cuda.stream(torch.cuda.Stream()):
        total = gpuferry.reduce_chunks(first_value, x, combine=torch.add, chunk=1, using="torch")
    assert total.item() == sum(range(16))


@pytest.mark.parametrize("elsewhere", [False, True])
def test_drops_and_copies_spare_a_graph_capture(torch, elsewhere):
    x, total = np.ones(32 * MIB, "u1"), torch.zeros(9, device="cuda")
    dropped = [torch.from_dlpack(to_device(x)), to_host(to_device(x))]
    graph, results = torch.cuda.CUDAGraph(), []
    round_trip = threading.Thread(target=lambda: results.append(to_host(to_device(x))))
    with torch.cuda.graph(graph):
        total += 1
        dropped.clear()
        if elsewhere:
            round_trip.start()
            round_trip.join()
        else:
            round_trip.run()
        with pytest.raises(gpuferry.StreamCapturedError):
            to_host(total)
        with pytest.raises(gpuferry.StreamCapturedError):
            gpuferry.trim()
    graph.replay()
    assert holds(total, 1) and holds(results[0], 1)


def test_a_stalled_download_holds_up_no_other_thread(torch):
    d, other = torch.ones(MIB, device="cuda"), to_device(np.ones(MIB))
    end = stall(seconds=0.4)
    held = threading.Thread(target=to_host, args=(d,))
    held.start()
    assert holds(to_host(other), 1) and not end.query()
    held.join()
