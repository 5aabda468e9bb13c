"""What `gpuferry exec` keeps of a program's process, and what it refuses."""

import functools
import os
import pty
import signal
import subprocess
import sys
import time

import pytest

from c_programs import compile_c, printed_variables, run
from rig import COMMAND, run_command

both_modes = pytest.mark.parametrize("mode", [[], ["--quiet"]], ids=["parent", "replaced"])
WAITER = """if True:
    import os, signal, sys
    wanted = {signal.SIGINT, signal.SIGTERM, signal.SIGUSR1, signal.SIGHUP}
    signal.pthread_sigmask(signal.SIG_BLOCK, wanted)
    print(os.getpid(), flush=True)
    while (got := signal.sigtimedwait(wanted, 60).si_signo) != signal.SIGTERM:
        print("got", got, flush=True)
    sys.exit(42)
"""


@both_modes
def test_arguments_streams_and_status_are_kept(mode):
    words = [b"", b"a b", b"--json", b"--", b"$HOME", b"\xff"]
    script = 'cat; printf "[%s]" "$@"; echo problem >&2; exit 77'
    line = [COMMAND, "exec", *mode, "sh", "-c", script, "sh", *words]
    ended = subprocess.run(line, input=b"in\0", capture_output=True, timeout=60)
    assert ended.stdout == b"in\0" + b"".join(b"[%s]" % word for word in words)
    summary = b"" if mode else b"gpuferry: saw no copy between the host and a GPU\n"
    assert (ended.returncode, ended.stderr) == (77, b"problem\n" + summary)


@both_modes
@pytest.mark.parametrize("name", ["KILL", "ABRT", "PIPE", "INT", "SEGV"])
def test_a_program_that_a_signal_ends_ends_the_command_by_it(mode, name, tmp_path):
    script = f"ulimit -c 0; kill -{name} $$"
    ended = run_command("exec", *mode, "sh", "-c", script, TMPDIR=str(tmp_path))
    assert ended.returncode == -signal.Signals["SIG" + name] and not os.listdir(tmp_path)


@pytest.mark.parametrize("mode", [[], ["--quiet"], ["--trace", "t.json"]], ids=str)
@pytest.mark.parametrize("is_changed", [False, True])
def test_ignored_and_blocked_signals_and_closed_streams_are_inherited(mode, is_changed, tmp_path):
    def prepare():
        if is_changed:
            for each in signal.SIGPIPE, signal.SIGCHLD, signal.SIGABRT, signal.SIGHUP:
                signal.signal(each, signal.SIG_IGN)
            signal.pthread_sigmask(signal.SIG_BLOCK, {signal.SIGUSR2})
            os.close(0)

    def seen(*line):
        options = {"preexec_fn": prepare, "capture_output": True, "cwd": tmp_path, "timeout": 60}
        return subprocess.run(line, check=True, **options).stdout

    for line in ["grep", "^Sig[BI]", "/proc/self/status"], ["ls", "/proc/self/fd"]:
        assert seen(COMMAND, "exec", *mode, *line) == seen(*line)


@pytest.mark.parametrize("mode", [[], ["--quiet"], ["--trace", "t.json"]], ids=str)
def test_signals_to_the_command_reach_the_program(mode, tmp_path):
    line = [COMMAND, "exec", *mode, sys.executable, "-c", WAITER]
    with subprocess.Popen(line, stdout=subprocess.PIPE, text=True, cwd=tmp_path) as command:
        command.stdout.readline()
        for each in signal.SIGUSR1, signal.SIGINT, signal.SIGHUP:
            command.send_signal(each)
            assert command.stdout.readline() == f"got {each:d}\n"
        command.terminate()
        assert command.wait(60) == 42


@both_modes
def test_an_alarm_that_was_set_earlier_is_the_programs(mode):
    def ending(seconds, code):
        line = [COMMAND, "exec", *mode, sys.executable, "-c", f"import signal, time; {code}"]
        alarm = functools.partial(signal.setitimer, signal.ITIMER_REAL, seconds)
        return subprocess.run(line, preexec_fn=alarm).returncode

    assert ending(0.5, "time.sleep(30)") == -signal.SIGALRM
    assert ending(100, "assert signal.alarm(0) > 50") == 0


def test_killing_the_command_kills_the_program(tmp_path):
    line = [COMMAND, "exec", sys.executable, "-c", WAITER]
    variables = os.environ | {"TMPDIR": str(tmp_path)}
    with subprocess.Popen(line, stdout=subprocess.PIPE, env=variables) as command:
        command.stdout.readline()
        command.kill()
        # The pipe closes only with the program.
        assert command.communicate(timeout=30)[0] == b""


@pytest.mark.filterwarnings("ignore:.*fork")
@pytest.mark.parametrize("start", ["", "import os; os.setpgid(0, 0)\n"], ids=["same", "own group"])
def test_ctrl_c_at_a_terminal_reaches_the_program_once(start):
    command, terminal = pty.fork()
    if command == 0:
        os.execv(COMMAND, [COMMAND, "exec", sys.executable, "-c", start + WAITER])
    with open(terminal, "r+b", buffering=0) as screen:
        program = int(screen.readline())
        # Otherwise the program could take two for one.
        os.kill(command, signal.SIGCONT if start else signal.SIGSTOP)
        screen.write(b"\x03")
        assert b"got 2" in screen.readline()
        os.kill(command, signal.SIGCONT)
        time.sleep(0.2)
        os.kill(program, signal.SIGTERM)
        assert b"saw no copy" in screen.readline()
        assert os.waitstatus_to_exitcode(os.waitpid(command, 0)[1]) == 42


def test_a_temporary_folder_that_cannot_be_used_is_named(tmp_path):
    ended = run_command("exec", "true", TMPDIR=str(tmp_path / "missing"))
    assert ended.returncode == 125 and "missing; set TMPDIR" in ended.stderr


def test_a_program_with_address_sanitizer_starts(tmp_path):
    line = ["cc", "-fsanitize=address", "-x", "c", "-", "-o", tmp_path / "program"]
    if subprocess.run(line, input=b"int main(void) { return 7; }").returncode:
        pytest.skip("needs libasan")
    assert run_command("exec", tmp_path / "program", ASAN_OPTIONS="detect_leaks=0").returncode == 7


def test_an_earlier_preload_stays_and_finds_what_comes_after_it(tmp_path):
    other = str(compile_c("programs/other_wrapper.c", tmp_path / "other.so", "-shared", "-fPIC"))
    ours, shifted = printed_variables()["LD_PRELOAD"].split(":")[-1], os.geteuid() + 4242
    variables = printed_variables(LD_PRELOAD=f" libm.so.6 {ours}:libc.so.6")
    assert variables["LD_PRELOAD"] == f"libm.so.6:libc.so.6:{ours}"
    for preloaded in f"{other}:{ours}", f"{ours}:{other}":
        assert run("id", "-u", LD_PRELOAD=preloaded).stdout == f"{shifted}\n"
    ended = run_command("exec", "-q", "printenv", "LD_PRELOAD", LD_PRELOAD="libm.so.6")
    assert ended.stdout == f"libm.so.6:{ours}\n"


@both_modes
@pytest.mark.parametrize(
    ("program", "status", "words"),
    [
        ("no-such-program", 127, "PATH"),
        ("python train.py", 127, "words of their own"),
        ("my-job", 127, "./"),
        ("./my-job", 127, "line endings"),
        ("./data", 126, "may execute"),
        ("/", 126, "may execute"),
    ],
)
def test_a_program_that_cannot_run_is_named(mode, tmp_path, program, status, words):
    (tmp_path / "my-job").write_bytes(b"#!/bin/sh\r\n")
    (tmp_path / "my-job").chmod(0o755)
    (tmp_path / "data").touch()
    ended = run_command("exec", *mode, "--", program, cwd=tmp_path)
    assert ended.returncode == status and f'"{program}"' in ended.stderr and words in ended.stderr


@pytest.mark.parametrize(
    ("line", "status", "words"),
    [
        ("--trace missing/t.json touch ran", 125, "can't write"),
        ("--trace in.json touch ran in.json", 125, "would overwrite"),
        ("--device 0 touch ran", 125, "CUDA_VISIBLE_DEVICES"),
        ("--print-env --observe", 125, "--trace"),
        ("--print-env touch ran", 2, "cannot be used"),
        ("--obsreve touch ran", 2, "--observe"),
        ("", 2, "PROGRAM"),
    ],
)
def test_a_wrong_line_runs_nothing(tmp_path, line, status, words):
    (tmp_path / "in.json").write_text("kept")
    ended = run_command("exec", *line.split(), cwd=tmp_path)
    assert ended.returncode == status and words in ended.stderr
    assert os.listdir(tmp_path) == ["in.json"] and (tmp_path / "in.json").read_text() == "kept"
