"""A program's copies under `gpuferry exec`: on the GPU, or else with the fake driver."""

import json
import os
import signal
import subprocess
import sys

import pytest

from c_programs import (
    TOOLKIT,
    compile_c,
    needs_two_cores,
    printed_variables,
    run,
    run_under_exec,
)
from rig import COMMAND, MIB, run_command

pytestmark = needs_two_cores


@pytest.fixture(scope="module")
def scenes(tmp_path_factory):
    output = tmp_path_factory.mktemp("scenes") / "scenes"
    return compile_c("programs/scenes.c", output, "-DBY_PROC_ADDRESS")


@pytest.mark.parametrize(
    ("seed", "way", "stream", "options"),
    [
        (1, "BY_LINKING", "LEGACY", []),
        (2, "BY_LINKING", "PER_THREAD", ["--timeline"]),
        (3, "BY_DLSYM", "LEGACY", ["--timeline"]),
        (4, "BY_DLSYM", "PER_THREAD", []),
        (5, "BY_PROC_ADDRESS", "LEGACY", []),
        (6, "BY_PROC_ADDRESS", "PER_THREAD", []),
        (7, "BY_PROC_ADDRESS", "LEGACY", ["--observe"]),
    ],
)
def test_random_calls_give_the_drivers_bytes_and_codes(
    driver, tmp_path, seed, way, stream, options
):
    fake = driver.get("LD_LIBRARY_PATH", "").split(":")[0]
    linked = [f"{fake}/libcuda.so.1"] if fake else [f"-L{TOOLKIT}/lib64/stubs", "-lcuda"]
    flags = [f"-D{way}", f"-D{stream}", *(linked if way == "BY_LINKING" else [])]
    program = compile_c("programs/random_calls.c", tmp_path / "calls", *flags)
    line = program, str(seed), os.environ.get("GPUFERRY_TEST_CALLS", "80")
    plain = run(*line, **driver)
    assert plain.returncode == 0, plain.stderr
    output, report = run_under_exec(*line, options=options, **driver)
    assert output.splitlines() == plain.stdout.splitlines()
    assert ": 1 0 " in output
    if "--observe" in options:
        assert report["taken"]["copies"] == 0 and set(report["left"]) == {"observed"}
    else:
        assert report["taken"]["copies"] >= 25 and "staging-failed" not in report["left"]
        assert {"small", "pinned", "invalid", "context"} <= set(report["left"])


def test_the_counts_cover_threads_children_resets_and_exit_handlers(driver, scenes):
    script = '"$0" start threads reset start trip trip_at_exit && "$0" start trip leave_at_once'
    _, report = run_under_exec("sh", "-c", script, scenes, **driver)
    taken = report["taken"]
    assert (taken["copies"], taken["bytes"], report["left"]) == (18, 144 * MIB, {})


def test_a_forked_child_gets_the_drivers_error_and_its_parent_goes_on(driver, scenes):
    _, report = run_under_exec(scenes, "start", "trip", "forked", "trip", **driver)
    assert (report["taken"]["copies"], report["left"]) == (4, {"forked": 1})


@pytest.mark.cpu
@pytest.mark.parametrize(
    "lacking",
    [{"FAKE_PIN_LIMIT": "0"}, {"FAKE_FULL": "0"}, {"RUST_MIN_STACK": str(1 << 60)}],
    ids=str,
)
def test_without_pinned_memory_streams_or_threads_the_driver_copies(driver, scenes, lacking):
    _, report = run_under_exec(scenes, "start", "trip", "trip", **driver | lacking)
    assert report["left"]["staging-failed"] >= 3


@pytest.mark.cpu
def test_managed_memory_and_one_core_are_left_to_the_driver(driver, scenes):
    assert run_under_exec(scenes, "start", "managed", **driver)[1]["left"] == {"managed": 1}
    line = "taskset", "-c", str(min(os.sched_getaffinity(0))), scenes, "start", "trip"
    assert run_under_exec(*line, **driver)[1]["left"] == {"one-core": 2}


@pytest.mark.cpu
def test_unmapped_memory_faults_in_the_driver_and_no_worker_starts(driver, scenes):
    line = "exec", "sh", "-c", 'ulimit -c 0; exec "$0" start unmapped', scenes
    ended = run_command(*line, **driver)
    assert ended.returncode == -signal.SIGSEGV and "took" not in ended.stderr


@pytest.mark.cpu
def test_the_workers_take_none_of_the_programs_signals(driver, scenes):
    _, report = run_under_exec(scenes, "start", "trip", "await_signal", **driver)
    assert report["taken"]["copies"] == 2


@pytest.mark.cpu
def test_a_program_without_cuda_gets_no_thread_and_no_driver(driver, scenes):
    output, _ = run_under_exec(scenes, "look_up", "count_threads", options=["--timeline"], **driver)
    assert output == "1 1 1\nthreads 1, driver 0\n"


@pytest.mark.cpu
@pytest.mark.parametrize(("options", "route"), [([], "staged"), (["--observe"], "driver")])
def test_a_trace_has_the_copies_waits_and_kernels_of_each_process(
    driver, scenes, tmp_path, options, route
):
    options = [*options, "--trace", tmp_path / "t.json", "--report", tmp_path / "t.html"]
    script = '"$0" start trip launch reset && "$0" start trip launch'
    _, report = run_under_exec("sh", "-c", script, scenes, options=options, **driver)
    assert [(each["name"][:6], each["dropped"]) for each in report["traces"]] == [("scenes", 0)] * 2
    spans = json.loads((tmp_path / "t.json").read_text())["traceEvents"]
    for process in 1, 2:
        own = [span for span in spans if span["pid"] == process and span["ph"] == "X"]
        assert {"upload", "download", "kernel", "fill", "host-wait"} <= {
            span["cat"] for span in own
        }
        ups = [span["args"] for span in own if span["cat"] == "upload"]
        assert sum(up["bytes"] for up in ups) == 8 * MIB and {up["route"] for up in ups} == {route}
    assert "scenes (process" in (tmp_path / "t.html").read_text()
    shown = json.loads(run_command("report", tmp_path / "t.json", "--json").stdout)
    assert [each["verdict"]["advice"] for each in shown["traces"]] == [
        each["verdict"]["advice"] for each in report["traces"]
    ]


@pytest.mark.parametrize("options", [[], ["--timeline"]], ids=str)
def test_a_librarys_constructor_may_copy(driver, scenes, tmp_path, options):
    shared = "-shared", "-fPIC", "-DBY_DLSYM", "-DAS_LIBRARY"
    library = compile_c("programs/scenes.c", tmp_path / "library.so", *shared)
    cores = compile_c("programs/sixteen_cores.c", tmp_path / "cores.so", *shared)
    variables = driver | {"LIBRARY": str(library), "LD_PRELOAD": str(cores)}
    _, report = run_under_exec(scenes, "load", options=options, **variables)
    assert report["taken"]["copies"] == 1


def test_a_stub_with_a_drivers_name_still_reaches_the_driver(driver, scenes, tmp_path):
    library = compile_c("programs/lazy_stub.c", tmp_path / "stub.so", "-shared", "-fPIC")
    output, _ = run_under_exec(scenes, "load", "count_threads", **driver, LIBRARY=str(library))
    assert output.endswith("driver 1\n")


def test_a_mapping_can_be_resized_after_a_download_into_it(driver, scenes):
    assert run_under_exec(scenes, "start", "resize", **driver)[1]["taken"]["copies"] == 2


@pytest.mark.cpu
def test_the_driver_is_not_asked_about_a_destroyed_green_context(driver, scenes):
    line = scenes, "start", "green", "trip", "reset"
    assert run_under_exec(*line, options=["--timeline"], **driver)[1]["taken"]["copies"] == 2


def test_a_context_may_be_destroyed_while_another_thread_releases(driver, scenes):
    line, slow = (scenes, "start", "destroy_beside_releases"), {"FAKE_DESTROY_US": "30000"}
    _, report = run_under_exec(*line, options=["--timeline"], **driver | slow)
    assert (report["taken"]["copies"], len(report["traces"])) == (6, 3)


@pytest.mark.cpu
def test_a_small_upload_is_taken_only_if_it_has_nothing_to_wait_for(driver, scenes):
    _, report = run_under_exec(scenes, "start", "rows_behind_work", **driver)
    assert (report["taken"]["copies"], report["left"]) == (1, {"small": 1})


@pytest.mark.cpu
def test_a_signals_handler_may_exit_within_a_traced_call(driver, scenes):
    ended = run_command("exec", "--observe", scenes, "start", "exit_in_a_handler", **driver)
    assert ended.returncode == signal.SIGALRM and "a trace is missing" in ended.stderr


@pytest.mark.parametrize("options", [[], ["--timeline"]], ids=str)
def test_a_program_may_empty_the_temporary_folder(driver, scenes, tmp_path, options):
    script = '"$0" start trip; rm -r "$TMPDIR"/gpuferry-??????; "$0" start trip trip'
    ended = run_command(
        "exec", *options, "sh", "-c", script, scenes, **driver, TMPDIR=str(tmp_path)
    )
    assert ended.returncode == 0 and "in 2 copies" in ended.stderr and "in 4 copies" in ended.stderr


def test_printed_variables_replace_earlier_ones(driver, scenes, tmp_path):
    earlier = printed_variables("--quiet", "--observe", "--trace", tmp_path / "t.json")
    later = printed_variables(**earlier)
    assert later == printed_variables()
    assert "took 16 MiB" in run(scenes, "start", "trip", **driver | earlier | later).stderr
    assert not os.listdir(tmp_path)


def test_a_trace_that_was_lost_is_named(driver, scenes):
    ended = run_command("exec", "--observe", scenes, "start", "trip", "leave_at_once", **driver)
    assert ended.returncode == 0 and "a trace is missing" in ended.stderr


def test_the_printed_variables_do_the_same_without_the_command(driver, scenes, tmp_path):
    script = 'set -a; eval "$("$0" exec --print-env --trace "$2")"; "$1" start trip forked'
    ended = run("sh", "-c", script, COMMAND, scenes, tmp_path / "it's $HOME %p.json", **driver)
    assert ended.returncode == 0
    assert [line[:34] for line in ended.stderr.splitlines() if " took " in line] == [
        "gpuferry: took no copy",
        "gpuferry: took 16 MiB in 2 copies,",
    ]
    [trace] = tmp_path.iterdir()
    assert trace.name.startswith("it's $HOME ") and run_command("report", trace).returncode == 0
    assert run(scenes, "start", "trip", **driver | printed_variables("--quiet")).stderr == ""


@pytest.mark.parametrize(("scenes_run", "status"), [([], 0), (["print_at_exit"], -signal.SIGPIPE)])
def test_a_summary_into_a_closed_pipe_changes_no_status(driver, scenes, scenes_run, status):
    reader, writer = os.pipe()
    os.close(reader)
    line, variables = [scenes, "start", "trip", *scenes_run], driver | printed_variables()
    ended = subprocess.run(line, stdout=writer, stderr=writer, env=os.environ | variables)
    os.close(writer)
    assert ended.returncode == status


def test_a_second_copy_of_gpuferry_goes_straight_to_the_driver(driver):
    code = """if True:
        import gpuferry, numpy as np
        x = np.random.default_rng(0).random(2 << 20)
        assert np.array_equal(gpuferry.to_host(gpuferry.to_device(x)), x)
    """
    line = sys.executable, "-c", code
    _, report = run_under_exec(*line, options=["--observe"], **driver, GPUFERRY_DEVICE="0")
    assert (report["taken"]["copies"], report["left"], report["traces"]) == (0, {}, [])
