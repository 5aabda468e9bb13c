"""The command under signals, full disks and quotas, which need a process's surroundings changed."""

import json
import os
import signal
import subprocess
import time
from pathlib import Path

import numpy as np
import pytest

from c_programs import run
from rig import COMMAND, MIB, assert_same, random, run_alone, run_command

EARLIER = b"an earlier output"
# Without /proc the command can't name a nameless file, as on a file system that has none.
NAMED_TEMPORARY = "mount -t tmpfs none /proc"
# Holds a large file open before the command starts, as the loader briefly does with libc.
SLOW_START = ["sh", "-c", '{ sleep 0.3; } < "$1"; exec "$@"', "sh"]


@pytest.fixture(autouse=True)
def on_the_cpu_device(monkeypatch):
    """A driver needs the /proc that some cases hide."""
    monkeypatch.setenv("GPUFERRY_DEVICE", "cpu")


def isolated(setup):
    """A command line that goes on in a mount namespace of its own, after `setup`."""
    line = ["unshare", "--map-root-user", "--mount", "sh", "-c", f'{setup} && exec "$@"', "sh"]
    if subprocess.run(["sh", "-c", '"$@" true', "sh", *line], capture_output=True).returncode:
        pytest.skip("needs a mount namespace")
    return line


@pytest.fixture
def folder(tmp_path):
    """It has a gigabyte's input that takes no room, and an earlier output."""
    big = np.lib.format.open_memmap(tmp_path / "big.npy", "w+", "u1", (1024 * MIB,))
    big[:5] = 7
    big.flush()
    (tmp_path / "out.npy").write_bytes(EARLIER)
    return tmp_path


def start_writing(folder, output, before=()):
    """Starts a run, and returns once a part of its output is written."""
    line = [*before, COMMAND, "run", "copy", "big.npy", "-o", output, "--trace", "t.json"]
    process = subprocess.Popen(line, cwd=folder, stdout=subprocess.PIPE, stderr=subprocess.PIPE)

    def is_writing():
        sizes = []
        for each in Path(f"/proc/{process.pid}/fd").iterdir():
            try:
                if each.readlink().parent == folder:
                    sizes.append(each.stat().st_size)
            except OSError:
                continue
        return any(MIB < size < 1000 * MIB for size in sizes)

    while not is_writing():
        assert process.poll() is None, process.stderr.read()
        time.sleep(0.002)
    return process


def assert_untouched(folder):
    assert sorted(os.listdir(folder)) == ["big.npy", "out.npy"]
    assert (folder / "out.npy").read_bytes() == EARLIER


@pytest.mark.parametrize("setup", [None, NAMED_TEMPORARY])
@pytest.mark.parametrize(("sent", "output"), [("SIGINT", "big.npy"), ("SIGTERM", "out.npy")])
def test_a_signal_leaves_every_file_as_it_was(folder, setup, sent, output):
    before = (folder / "big.npy").stat()
    process = start_writing(folder, output, isolated(setup) if setup else [])
    process.send_signal(signal.Signals[sent])
    assert process.communicate(timeout=60)[0] == b"" and process.returncode == -signal.Signals[sent]
    assert_untouched(folder)
    after = (folder / "big.npy").stat()
    assert (after.st_ino, after.st_mtime_ns) == (before.st_ino, before.st_mtime_ns)


def test_a_signal_that_was_ignored_stays_ignored(folder):
    process = start_writing(folder, "out.npy", ["nohup"])
    process.send_signal(signal.SIGHUP)
    process.communicate(timeout=120)
    assert process.returncode == 0 and np.load(folder / "out.npy", "r")[4] == 7
    (folder / "out.npy").unlink()


def test_an_input_that_shrinks_is_named(folder):
    process = start_writing(folder, "out.npy", SLOW_START)
    os.truncate(folder / "big.npy", MIB)
    assert b"big.npy shrank" in process.communicate(timeout=60)[1] and process.returncode == 1
    assert_untouched(folder)


@pytest.mark.parametrize("setup", ["true", NAMED_TEMPORARY])
@pytest.mark.parametrize("order", "CF")
def test_a_full_disk_spares_an_input_that_is_the_output(tmp_path, setup, order):
    np.save(tmp_path / "a.npy", np.arange(MIB, dtype="f4").reshape(1024, -1).copy(order))
    (tmp_path / "small").mkdir()
    script = '"$0" run smooth a.npy -o a.npy; echo $?; ls -A; cmp a.npy ../a.npy'
    small = f"mount -t tmpfs -o size=6m none {tmp_path}/small && cd {tmp_path}/small"
    line = [*isolated(f"{small} && cp ../a.npy . && {setup}"), "sh", "-c", script, COMMAND]
    ended = subprocess.run(line, capture_output=True, text=True, timeout=60)
    assert (ended.stdout, ended.returncode) == ("1\na.npy\n", 0) and "No space" in ended.stderr


@pytest.mark.parametrize("setup", ["true", NAMED_TEMPORARY, "ln t.json ../small/linked"])
def test_a_full_disk_spares_an_earlier_trace(tmp_path, setup):
    (tmp_path / "small").mkdir()
    small = f"mount -t tmpfs -o size=8k none {tmp_path}/small && cd {tmp_path}/small"
    script = 'GPUFERRY_TRACE=t.json "$0" vecadd --n 9 >/dev/null; rm -f linked; ls -A; cat t.json'
    line = [*isolated(f"{small} && echo earlier > t.json && {setup}"), "sh", "-c", script, COMMAND]
    ended = subprocess.run(line, capture_output=True, text=True, timeout=60)
    assert ended.stdout == "t.json\nearlier\n" and "No space" in ended.stderr


@pytest.mark.parametrize("folder_setup", ["true", "mount -o bind,ro . . && cd $PWD"])
def test_a_trace_goes_into_a_file_that_cannot_be_replaced(tmp_path, folder_setup):
    (tmp_path / "inner").mkdir()
    for name in ["real.json", "inner/t.json"]:
        (tmp_path / name).write_bytes(EARLIER)
    setup = f"cd {tmp_path}/inner && {folder_setup} && mount --bind ../real.json t.json"
    line = [*isolated(setup), "env", "GPUFERRY_TRACE=t.json", COMMAND, "info"]
    assert subprocess.run(line, capture_output=True, timeout=60).stderr == b""
    assert "traceEvents" in json.loads((tmp_path / "real.json").read_text())
    assert os.listdir(tmp_path / "inner") == ["t.json"]


def test_a_trace_goes_into_a_named_pipe(tmp_path):
    os.mkfifo(tmp_path / "pipe")
    with subprocess.Popen(["cat", tmp_path / "pipe"], stdout=subprocess.PIPE) as reader:
        run_command("info", GPUFERRY_TRACE=str(tmp_path / "pipe"))
        assert "traceEvents" in json.loads(reader.communicate(timeout=60)[0])


def test_a_process_that_skips_its_exit_handlers_leaves_no_empty_trace(tmp_path):
    code = "import os; gpuferry.to_device(np.ones(9)); os._exit(0)"
    run_alone(code, GPUFERRY_TRACE=str(tmp_path / "t-%p.json"))
    assert os.listdir(tmp_path) == []


def run_within(mebibytes, line, folder):
    """On one core, since each thread's stack counts towards the limit."""
    start = f"ulimit -d {mebibytes << 10}; exec taskset -c {min(os.sched_getaffinity(0))}"
    return run("sh", "-c", f'{start} "$0" {line}', COMMAND, cwd=folder, RUST_BACKTRACE="0")


def test_too_little_memory_for_a_part_of_the_files_is_an_error(tmp_path):
    np.lib.format.open_memmap(tmp_path / "in.npy", "w+", "f4", (4096, 4096), True).flush()
    # Which allocation fails first depends on the build.
    runs = (
        run_within(limit, "run copy in.npy -o out.npy", tmp_path) for limit in range(64, 160, 8)
    )
    assert any(each.returncode == 1 and "a part of the files" in each.stderr for each in runs)
    assert os.listdir(tmp_path) == ["in.npy"]


@pytest.mark.parametrize(
    ("line", "words"),
    [
        ("run smooth fortran.npy -o out.npy", "Fortran to C order"),
        ("run copy fortran.npy -o out.npy", "memory limit"),
        ("report big.json -o out.npy", "out of memory"),
    ],
)
def test_too_little_memory_is_an_error(tmp_path, line, words):
    np.lib.format.open_memmap(tmp_path / "fortran.npy", "w+", "f4", (4096, 4096), True).flush()
    other = {"gpuferry": {"format": 1, "traces": [], "curves": []}}
    (tmp_path / "big.json").write_text(
        json.dumps({"traceEvents": [{}] * 200_000, "otherData": other})
    )
    ended = run_within(16, line, tmp_path)
    assert ended.returncode == 1 and words in ended.stderr, ended.stderr
    assert sorted(os.listdir(tmp_path)) == ["big.json", "fortran.npy"]


def test_every_spelling_of_a_type_is_read_as_numpy_reads_it(tmp_path):
    # ml_dtypes adds names, which no file holds.
    names = [name for name, kind in np.sctypeDict.items() if kind.__module__ == "numpy"]
    names = [name for name in names if isinstance(name, str)]
    codes = [order + code for code in np.typecodes["All"] for order in ["", ">"]]
    for descr in [*names, *codes, "<d", "|?", "=F", "<f12", "<c24", "<f04", "<b2", "<d8", "<B1"]:
        header = repr({"descr": descr, "fortran_order": False, "shape": (3,)}).encode()
        start = b"\x93NUMPY\x01\x00" + len(header).to_bytes(2, "little")
        (tmp_path / "a.npy").write_bytes(start + header + (random(96) & 1).tobytes())
        ended = run_command("run", "copy", "a.npy", "-o", "b.npy", cwd=tmp_path)
        try:
            is_numeric = descr != "a" and np.dtype(descr).kind in "biufc"
        except TypeError:
            is_numeric = False
        assert ended.returncode == (0 if is_numeric else 1), (descr, ended.stderr)
        if is_numeric:
            assert_same(np.load(tmp_path / "b.npy"), np.load(tmp_path / "a.npy"))


def test_a_closed_pipe_costs_no_output(tmp_path):
    np.save(tmp_path / "a.npy", np.arange(9))
    reader, writer = os.pipe()
    os.close(reader)
    line = [COMMAND, "run", "add", "a.npy", "a.npy", "-o", "a.npy", "--trace", "t.json"]
    assert subprocess.run(line, cwd=tmp_path, stdout=writer, stderr=writer).returncode == 0
    assert sorted(os.listdir(tmp_path)) == ["a.npy", "t.json"]
    assert np.array_equal(np.load(tmp_path / "a.npy"), 2 * np.arange(9))


@pytest.mark.parametrize("cores", [0.5, 1.5, 2.5])
def test_workers_keep_within_a_cpu_quota(cores):
    # The files of both versions of cgroups, for whichever group this process is in.
    quota = int(cores * 100_000)
    setup = f"""mount -t tmpfs none /sys/fs/cgroup && cd /sys/fs/cgroup
        cut -d: -f3 /proc/self/cgroup | while read -r group; do mkdir -p ".$group" "cpu$group"
            echo cpu > ".$group/cgroup.controllers"; echo {quota} 100000 > ".$group/cpu.max"
            echo {quota} > "cpu$group/cpu.cfs_quota_us"; echo 100000 > "cpu$group/cpu.cfs_period_us"
        done"""
    line = [*isolated(setup), COMMAND, "info", "--json"]
    report = json.loads(subprocess.run(line, capture_output=True, check=True).stdout)
    free = json.loads(run_command("info", "--json").stdout)
    assert report["device"]["workers"] == min(max(int(cores), 1), free["device"]["workers"])


@pytest.mark.parametrize(
    "header",
    [b"(" * MIB, b"{'shape': (" + b"1," * 500_000, b"{'descr': '" + b"x" * (MIB - 99), b" " * MIB],
    ids=["nested", "dimensions", "string", "blank"],
)
def test_a_huge_header_is_refused_in_little_memory(tmp_path, header):
    (tmp_path / "a.npy").write_bytes(
        b"\x93NUMPY\x02\x00" + len(header).to_bytes(4, "little") + header
    )
    # Threads' stacks count as data too.
    limits = "ulimit -d 65536; ulimit -t 5"
    line = ["sh", "-c", f'{limits}; exec "$0" run copy a.npy -o b.npy --device cpu', COMMAND]
    ended = subprocess.run(line, cwd=tmp_path, capture_output=True, text=True)
    assert ended.returncode == 1 and "a.npy" in ended.stderr and len(ended.stderr) < 400
