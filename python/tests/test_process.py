"""Forks, exits, signals and the interpreter's lock."""

import _thread
import os
import signal
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import gpuferry
from rig import MIB, run_alone, stall


def test_a_forked_child_reads_results_drops_anything_and_is_told_to_spawn():
    run_alone("""
        import os
        x = np.arange(1 << 20)
        d, stream = gpuferry.to_device(x), gpuferry.Stream()
        held = [gpuferry.to_host(d), d.__dlpack__(), stream.record(), gpuferry.prefetch([x] * 9)]
        next(held[-1])
        calls = [lambda: gpuferry.to_host(d), stream.synchronize, lambda: next(held[-1])]
        if d.device.ordinal is not None:
            calls.append(lambda: gpuferry.to_device(x))
        if os.fork() == 0:
            assert (held[0] == x).all()
            for call in calls:
                try:
                    call()
                    os._exit(1)
                except gpuferry.ForkError as error:
                    assert "spawn" in str(error)
            assert (gpuferry.to_host(gpuferry.to_device(x, device="cpu")) == x).all()
            del held, d, stream, calls
        else:
            assert os.wait()[1] == 0
            assert (gpuferry.to_host(d) == x).all() and (held[0] == x).all()
    """)


def test_a_child_knows_of_the_fork_when_it_drops_other_threads_locals():
    run_alone("""
        import os, threading

        class Witness:
            def __del__(self):
                try:
                    stream.is_idle()
                except gpuferry.ForkError:
                    os._exit(0)

        def hold():
            local.witness = Witness()
            barrier.wait(), barrier.wait()

        stream, local, barrier = gpuferry.Stream(), threading.local(), threading.Barrier(2)
        threading.Thread(target=hold).start()
        barrier.wait()
        if os.fork() == 0:
            os._exit(1)
        barrier.wait()
        assert os.wait()[1] == 0
    """)


def test_an_exit_with_live_arrays_and_uploads_is_quiet():
    code = """
        import itertools
        x = np.ones(1 << 22)
        live = [gpuferry.to_device(x).__dlpack__(), gpuferry.to_host(gpuferry.to_device(x))]
        batches = gpuferry.prefetch(itertools.repeat(x), depth=20)
        next(batches)
    """
    with ThreadPoolExecutor(min(os.cpu_count(), 10)) as threads:
        assert set(threads.map(run_alone, [code] * 100)) == {("", "")}


def test_an_exit_after_leaving_a_data_loader_is_quiet(torch):
    printed = run_alone("""
        import torch
        loader = torch.utils.data.DataLoader(torch.rand(4096, 4096), batch_size=512)
        for batch in gpuferry.prefetch(loader, using="torch"):
            break
    """)
    assert printed == ("", "")


def test_other_threads_run_during_a_copy():
    x, ticks, usual = np.ones(256 * MIB, "u1"), [], sys.getswitchinterval()
    copier = threading.Thread(target=lambda: ticks.append(gpuferry.to_device(x)))
    gpuferry.to_device(x[:1])
    # Then only a call that lets go of the lock gives this thread a turn.
    sys.setswitchinterval(100)
    try:
        copier.start()
        ticks.append("main")
        copier.join()
    finally:
        sys.setswitchinterval(usual)
    assert ticks[0] == "main"


def test_ctrl_c_ends_a_long_copy_between_its_parts():
    rows = np.broadcast_to(np.ones(1, "u1"), (2,) * 20)
    d, out = gpuferry.to_device(rows), np.zeros((2,) * 20, "u1").T
    threading.Timer(0.01, _thread.interrupt_main).start()
    with pytest.raises(KeyboardInterrupt):
        gpuferry.to_host(d, out=out)
    assert not out.all()


def test_the_signal_cases_pass_in_a_background_job():
    case = f"{__file__}::{test_ctrl_c_ends_a_long_copy_between_its_parts.__name__}"
    line = ["sh", "-c", '"$@" & wait $!', "sh", sys.executable, "-m", "pytest", "-q", case]
    ended = subprocess.run(line, capture_output=True, text=True, timeout=120)
    assert ended.returncode == 0, ended.stdout


@pytest.mark.gpu
def test_ctrl_c_ends_the_wait_for_a_stalled_stream(torch):
    d = torch.ones(9, device="cuda")
    end = stall(seconds=1)
    threading.Timer(0.05, os.kill, (os.getpid(), signal.SIGINT)).start()
    with pytest.raises(KeyboardInterrupt):
        gpuferry.to_host(d)
    assert not end.query()
    assert (gpuferry.to_host(d) == 1).all()


FORK_BESIDE_RESULTS = """
    import ctypes, os

    def is_left_out(address):
        for line in open("/proc/self/smaps"):
            first = line.split()[0]
            if not first.endswith(":"):
                start, end = (int(each, 16) for each in first.split("-"))
            elif first == "VmFlags:" and start <= address < end:
                return {"dc", "wf"} & set(line.split())

    x = np.arange(1, 900_000)
    d = gpuferry.to_device(x)
    (live, idle, held), small = gpuferry.to_host([d] * 3), gpuferry.pinned_empty(3)
    dropped, small[:] = [idle.ctypes.data, held.ctypes.data], 7
    del idle
    d.device._record_deferred(1, 0)
    del held
    # Then no kernel moves the parent off the device's pages. gVisor doesn't tell.
    assert os.uname().release == "4.4.0" or all(map(is_left_out, [live.ctypes.data, *dropped]))
    reader, writer = os.pipe()
    if os.fork() == 0:
        os.read(reader, 1)
        assert not any(any(ctypes.string_at(address, 4096)) for address in dropped)
        # Older kernels can move only what is one mapping.
        spans = [line.split()[0].split("-") for line in open("/proc/self/maps")]
        first, last = live.ctypes.data, live.ctypes.data + live.nbytes
        assert any(int(start, 16) <= first and last <= int(end, 16) for start, end in spans)
        if os.fork() != 0:
            assert os.wait()[1] == 0
        assert (live == x).all() and (small == 7).all()
        live[:] = 0
    else:
        live += 1
        os.write(writer, b"x")
        assert os.wait()[1] == 0
        assert (gpuferry.to_host(gpuferry.to_device(live)) == x + 1).all()
        assert (gpuferry.to_host(gpuferry.to_device(x + 2), out=live) == x + 2).all()
"""


@pytest.mark.gpu
def test_a_child_gets_a_copy_of_live_results_and_of_no_other_pinned_memory():
    run_alone(FORK_BESIDE_RESULTS)


@pytest.mark.gpu
@pytest.mark.parametrize("start", ["torch.ones(1).cuda()", "cupy.ones(1)"])
def test_a_child_is_told_to_spawn_if_only_another_library_had_used_the_gpu(torch, cupy, start):
    code = f"""
        import os, pytest, {start.split(".")[0]}
        {start}
        if os.fork() == 0:
            with pytest.raises(gpuferry.ForkError, match="spawn"):
                gpuferry.to_device(np.ones(1))
            assert gpuferry.device_count() == 0
            os._exit(0)
        assert os.wait()[1] == 0
    """
    run_alone(code, GPUFERRY_DEVICE="auto")
