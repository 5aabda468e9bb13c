"""Checkpoints in real training: a killed run, and two ranks."""

import os
import signal
import subprocess
import sys
from pathlib import Path

import gpuferry


def start(program, *arguments):
    device = gpuferry.get_device().ordinal
    variables = {
        "GPUFERRY_DEVICE": "cpu" if device is None else str(device),
        "CUBLAS_WORKSPACE_CONFIG": ":4096:8",
        "GLOO_SOCKET_IFNAME": "lo",
        "OMP_NUM_THREADS": "1",
    }
    line = [sys.executable, Path(__file__).parent / "programs" / program, *map(str, arguments)]
    return subprocess.Popen(line, env=os.environ | variables, stdout=subprocess.PIPE, text=True)


def ended(process):
    try:
        return process.communicate(timeout=120)[0].split(), process.returncode
    finally:
        process.kill()


def test_a_run_that_is_killed_in_a_save_resumes_bit_for_bit(torch, tmp_path):
    through = start("resumed_training.py", tmp_path / "through", -1)
    path = tmp_path / "killed"
    assert ended(start("resumed_training.py", path, 9)) == (["0"], -signal.SIGKILL)
    (first_step, digest), status = ended(start("resumed_training.py", path, -1))
    assert (first_step, status) == ("6", 0)
    assert ended(through) == (["0", digest], 0)


def test_two_ranks_stage_their_dtensors(torch, tmp_path):
    ranks = [start("staged_dtensors.py", rank, tmp_path) for rank in range(2)]
    assert [ended(rank)[1] for rank in ranks] == [0, 0]


def test_the_stager_copies_what_it_cannot_move(torch):
    device = str(gpuferry.get_device())
    weight = torch.nn.Parameter(torch.ones(3, device=device))
    state = {"a": weight, "tied": weight, "sparse": torch.eye(2).to_sparse(), "set": {1}}
    staging = gpuferry.torch.CheckpointStager().stage(state)
    state["set"].add(2), state["sparse"].mul_(0), weight.data.zero_()
    staged = staging.result(60)
    assert staged["a"] is staged["tied"] and staged["a"].is_cpu and staged["a"].tolist() == [1] * 3
    assert staged["set"] == {1} and staged["sparse"].to_dense().sum() == 2
