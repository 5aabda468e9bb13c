"""Ctrl-C at any point, and exits that overtake other threads."""

import contextlib
import functools
import itertools
import random
import signal
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import gpuferry
from rig import assert_same, by_its_library, run_alone, whole


@contextlib.contextmanager
def at_a_call(chance):
    """Python looks for signals where a function begins, and where a built-in one has ended."""
    events = itertools.count(chance.choice([9, 40, 150, 600]) * chance.random() // 1, -1)

    def interrupt(frame, event, function):
        # Newer Pythons report a lock's `__enter__` too, but look for no signal after it.
        if getattr(function, "__name__", "") == "__enter__" and event == "c_return":
            return
        is_ours = frame.f_globals.get("__package__") == "gpuferry"
        if event in ("call", "c_return") and is_ours and next(events) <= 0:
            raise KeyboardInterrupt

    sys.setprofile(interrupt)
    try:
        yield
    finally:
        sys.setprofile(None)


@contextlib.contextmanager
def by_a_timer(chance):
    def interrupt(_, frame):
        while frame is not None and frame.f_globals.get("__package__") != "gpuferry":
            frame = frame.f_back
        if frame is not None:
            raise KeyboardInterrupt

    usual = signal.signal(signal.SIGALRM, interrupt)
    signal.setitimer(signal.ITIMER_REAL, 10 ** chance.uniform(-5, -2))
    try:
        yield
    finally:
        signal.setitimer(signal.ITIMER_REAL, 0)
        signal.signal(signal.SIGALRM, usual)


# Python only prints an interrupt that comes within a finalizer.
pytestmark = pytest.mark.filterwarnings("ignore::pytest.PytestUnraisableExceptionWarning")


@pytest.fixture(params=[at_a_call, by_a_timer])
def retried(request):
    """Makes a call until no interrupt ends it."""
    chance, interrupts = random.Random(0), []

    def retry(call):
        for attempt in itertools.count():
            try:
                with request.param(chance) if attempt < 8 else contextlib.nullcontext():
                    return call()
            except KeyboardInterrupt:
                interrupts.append(attempt)

    yield retry
    assert len(interrupts) >= 10


@pytest.mark.parametrize("kind", [iter, lambda items: (each for each in items)])
def test_each_batch_comes_once_or_there_is_an_error(retried, using, kind):
    items = [{"x": np.full(3000, at, "i4"), "at": at} for at in range(20)]
    for _ in range(5):
        batches, got, errors = gpuferry.prefetch(kind(items), using=using), [], 0

        def take(batches=batches, got=got):
            for batch in batches:
                got += [batch]
                return True

        while True:
            try:
                if not retried(take):
                    break
            except gpuferry.SourceInterruptedError:
                errors += 1
        numbers = [batch["at"] for batch in got]
        assert numbers == list(range(len(got))) and (len(got) == 20 or errors)
        assert all((by_its_library(batch["x"]) == batch["at"]).all() for batch in got)


def test_an_interrupt_as_a_loop_sets_an_attribute_leaves_it_usable():
    def interrupt(frame, event, _):
        if event == "return" and frame.f_code is gpuferry.Prefetcher.__setattr__.__code__:
            raise KeyboardInterrupt

    batches = gpuferry.prefetch(iter([whole(3)]))
    sys.setprofile(interrupt)
    with pytest.raises(KeyboardInterrupt):
        iter(batches)
    assert len(list(batches)) == 1


def test_a_generator_that_ctrl_c_has_ended_is_not_taken_for_a_whole_epoch():
    def source():
        yield from map(np.array, range(2))
        raise KeyboardInterrupt

    batches = gpuferry.prefetch(source())
    with pytest.raises(KeyboardInterrupt):
        next(batches)
    assert [int(gpuferry.to_host(next(batches))) for _ in range(2)] == [0, 1]
    with pytest.raises(gpuferry.SourceInterruptedError, match="lost a batch"):
        next(batches)


def test_map_chunks_works_again_after_each_interrupt(retried, using):
    for seed in range(20):
        x = whole((40, 3000), seed)
        call = functools.partial(gpuferry.map_chunks, lambda c: c + 1, x, chunk=7, using=using)
        assert_same(retried(call), x + 1)


def test_a_transfer_can_be_started_and_collected_again(retried, using):
    for seed in range(20):
        tree = [whole(size, seed) for size in (9, 300_000, 5, 5)][: 1 + seed % 4]
        upload = retried(functools.partial(gpuferry.to_device_async, tree, using=using))
        download = retried(functools.partial(gpuferry.to_host_async, retried(upload.result)))
        for result, array in zip(retried(download.result), tree, strict=True):
            assert_same(result, array)
    gpuferry.get_device().synchronize()


def test_an_offloaded_step_can_be_made_again(retried, torch):
    x = torch.from_numpy(whole((64, 64))).to(str(gpuferry.get_device())).requires_grad_()

    def gradient(hooks):
        with hooks():
            loss = x.sin().sin().sin().sum()
        return torch.autograd.grad(loss, x)[0]

    offloading = functools.partial(gpuferry.torch.offload_activations, min_bytes=0, window_bytes=0)
    with torch.autograd.set_multithreading_enabled(False):
        for _ in range(100):
            result = retried(functools.partial(gradient, offloading))
            assert torch.equal(result, gradient(contextlib.nullcontext))


WORK = """
    import itertools, os, signal, sys, threading, time
    x = np.ones((64, 4096))

    def pause(value):
        time.sleep(0.0001)
        return value

    LOOPS = [
        lambda: all(gpuferry.prefetch(map(pause, itertools.repeat([x])))),
        lambda: gpuferry.to_host(gpuferry.to_device([x, x.astype(">f4")])),
        lambda: gpuferry.map_chunks(pause, x, chunk=8),
        lambda: gpuferry.to_device_async(x).result(),
    ]

    def forever(loop):
        while True:
            loop()

    [loop() for loop in LOOPS[1:]]
"""


def run_often(code, times):
    with ThreadPoolExecutor(4) as threads:
        return set(threads.map(run_alone, [WORK + code] * times))


def test_an_exit_with_daemon_threads_in_our_calls_is_quiet():
    code = """
    for loop in LOOPS:
        threading.Thread(target=forever, args=[loop], daemon=True).start()
    time.sleep(0.05)
    """
    assert run_often(code, 8) == {("", "")}


def test_an_exit_by_ctrl_c_in_a_loop_is_prompt():
    code = """
    signal.signal(signal.SIGALRM, lambda *_: sys.exit(0))
    signal.setitimer(signal.ITIMER_REAL, 0.02, 0.5)
    forever(LOOPS[0])
    """
    assert {out for out, _ in run_often(code, 4)} == {""}


def test_a_thread_that_outlasts_the_main_one_gets_every_batch():
    printed = run_alone("""
        import threading

        def late():
            threading.main_thread().join()
            print(len(list(gpuferry.prefetch([np.ones(1 << 18)] * 9))))

        threading.Thread(target=late).start()
    """)
    assert printed == ("9\n", "")
