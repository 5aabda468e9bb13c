"""The context manager, and the variable."""

import json
import time

import numpy as np
import pytest

import gpuferry
from gpuferry import ArgumentError
from rig import MIB, run_alone


def moved(trace, kind):
    return sum(span.bytes for span in trace.spans if span.kind == kind)


def test_a_block_records_its_own_copies():
    x = np.arange(MIB)
    gpuferry.to_device(x)
    with gpuferry.trace(name="mine") as trace:
        d = gpuferry.to_device(x)
        assert (moved(trace, "upload"), moved(trace, "download")) == (x.nbytes, 0)
        assert (gpuferry.to_host(d, out=np.zeros_like(x)) == x).all()
    gpuferry.to_host(d)
    assert moved(trace, "upload") == moved(trace, "download") == x.nbytes
    upload = next(span for span in trace.spans if span.kind == "upload")
    assert (upload.route, upload.memory, trace.dropped) == ("staged", "ordinary", 0)
    verdict = trace.verdict
    assert verdict.elapsed == max(span.end for span in trace.spans) >= verdict.floor > 0
    assert str(trace).startswith("mine: ") and f"Verdict: {verdict.cause}." in str(trace)
    assert max(map(len, trace.timeline(width=60).splitlines())) <= 60


def test_the_function_of_map_chunks_counts_as_its_kernel(using):
    x = np.arange(4000, dtype=np.float32)
    with gpuferry.trace() as trace:
        y = gpuferry.map_chunks(lambda a: a + 1, x, out=np.zeros_like(x), chunk=1000, using=using)
    assert (y == x + 1).all()
    assert [span.chunk for span in trace.spans if span.kind == "kernel"] == [0, 1, 2, 3]


def test_the_first_call_without_out_counts_too():
    with gpuferry.trace() as trace:
        gpuferry.map_chunks(lambda a: a, np.ones(4), chunk=2)
    assert sum(span.kind == "kernel" for span in trace.spans) == 2


def test_a_slow_source_is_told_from_a_slow_consumer():
    def batches(pause):
        for _ in range(3):
            time.sleep(pause)
            yield np.ones(4)

    for in_source, in_loop in [(0.1, 0), (0, 0.1)]:
        with gpuferry.trace() as trace:
            for _ in gpuferry.prefetch(batches(in_source), depth=1):
                time.sleep(in_loop)
        assert ("`source of prefetch` took" in trace.verdict.finding) == (in_source > 0)
    assert {"main", "prefetch"} <= {each for s in trace.spans for each in (s.thread, s.stream)}


def test_a_list_of_small_arrays_is_few_copies():
    arrays = list(np.ones((500, 1024), np.float32))
    with gpuferry.trace() as one_by_one:
        kept = [gpuferry.to_device(each) for each in arrays]
    with gpuferry.trace() as together:
        kept = gpuferry.to_device(arrays)
    counts = [sum(s.kind == "upload" for s in each.spans) for each in (one_by_one, together)]
    assert counts[0] == len(kept) and counts[1] < 10 and together.verdict.cause != "small-copies"


@pytest.mark.parametrize("error", [ZeroDivisionError, KeyboardInterrupt])
def test_an_exception_leaves_the_file_written(tmp_path, monkeypatch, error):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(error), gpuferry.trace("t.json", max_spans=3) as trace:
        monkeypatch.chdir("/")
        for _ in range(10):
            gpuferry.to_device(np.ones(5))
        raise error
    saved = json.loads((tmp_path / "t.json").read_text())
    assert saved["otherData"]["gpuferry"]["format"] == 1
    assert sum(event["ph"] == "X" for event in saved["traceEvents"]) == len(trace.spans) <= 3
    assert trace.dropped >= 17


def test_misuse_is_named(tmp_path):
    with gpuferry.trace() as used:
        pass
    for call, words in [
        (lambda: gpuferry.trace(tmp_path / "missing" / "t.json"), "folder that exists"),
        (lambda: gpuferry.trace(3), "path is 3"),
        (lambda: gpuferry.trace(name=None), "name is None"),
        (lambda: gpuferry.trace(max_spans=-1), "max_spans"),
        (lambda: gpuferry.trace().verdict, "with gpuferry.trace"),
        (used.__enter__, "another"),
        (lambda: used.save(tmp_path), "name a file"),
        (lambda: used.timeline(width=3), "from 40"),
    ]:
        with pytest.raises(ArgumentError, match=words):
            call()


def test_the_variable_traces_a_program_and_not_its_forked_child(tmp_path, monkeypatch):
    monkeypatch.setenv("GPUFERRY_TRACE", str(tmp_path / "t.json"))
    _, errors = run_alone("""
        import os, sys, warnings
        d = gpuferry.to_device(np.ones(100, np.uint8))
        warnings.simplefilter("ignore")
        if os.fork() == 0:
            gpuferry.to_device(np.ones(7, np.uint8), device="cpu")
            sys.exit()
        assert os.wait()[1] == 0 and not os.path.exists(os.environ["GPUFERRY_TRACE"])
    """)
    events = json.loads((tmp_path / "t.json").read_text())["traceEvents"]
    assert [e["args"]["bytes"] for e in events if e.get("cat") == "upload"] == [100] and not errors


def test_a_forked_child_leaves_the_block_quietly(tmp_path):
    run_alone(f"""
        import os, sys
        with gpuferry.trace({str(tmp_path / "t.json")!r}):
            if os.fork() == 0:
                sys.exit(7)
            assert os.wait()[1] == 7 << 8 and not os.listdir({str(tmp_path)!r})
    """)


@pytest.mark.cpu
@pytest.mark.parametrize("first", ["", "work()"])
def test_the_variable_in_a_forked_pool_gives_a_warning_and_no_empty_file(tmp_path, first):
    code = f"""
        import multiprocessing

        def work():
            gpuferry.to_device(np.ones(9))

        {first}
        with multiprocessing.get_context("fork").Pool(1) as pool:
            pool.apply(work)
    """
    _, errors = run_alone(code, GPUFERRY_TRACE=str(tmp_path / "t-%p.json"))
    assert errors.count("GPUFERRY_TRACE saves nothing") == 1
    assert [each.stat().st_size > 0 for each in tmp_path.iterdir()] == [True] * bool(first)
