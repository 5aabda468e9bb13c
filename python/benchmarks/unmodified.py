"""The same programs with and without `gpuferry exec`. Needs a GPU, nvcc, and the command on PATH.

Arguments pick the parts: programs, sizes, arrays, model.
"""

import collections
import os
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

EXEC = ["gpuferry", "exec", "--"]
AIMS = {"cudaMemcpy2D": 20, "from_pretrained": 3, "cpu_offload": 3, "launches": 1 / 1.02}


def show(name: str, call: Callable[[], Any], is_right: Callable[[Any], Any], rounds: int) -> None:
    import torch

    times = []
    for _ in range(1 + rounds):
        torch.cuda.synchronize()
        started = time.perf_counter()
        result = call()
        torch.cuda.synchronize()
        times.append(time.perf_counter() - started)
        if not is_right(result):
            raise SystemExit(f"{name} gave wrong bytes")
        del result
    print(name, statistics.median(times[1:]) * 1e3, flush=True)


def arrays() -> None:
    import cupy
    import numpy as np
    import torch
    from numba import cuda

    count, generator = 64 << 20, np.random.default_rng(0)
    data = torch.rand(count + (1 << 20), device="cuda")
    on_host, out, part = data.cpu(), cupy.empty(count, "f4"), slice(0)

    def some(array: Any) -> Any:
        nonlocal part
        start = 64 * int(generator.integers(1 << 14))
        part = slice(start, start + count)
        return array[part]

    def is_right(result: Any) -> bool:
        return bool(torch.equal(torch.as_tensor(result, device="cuda"), data[part]))

    show("PyTorch .cuda()", lambda: some(on_host).cuda(), is_right, 7)
    show("PyTorch .cpu()", lambda: some(data).cpu(), is_right, 5)
    show("CuPy .set", lambda: out.set(some(on_host.numpy())) or out, is_right, 7)
    show("Numba to_device", lambda: cuda.to_device(some(on_host.numpy())), is_right, 7)


def model(folder: str) -> None:
    import accelerate
    import torch
    from transformers import LlamaConfig, LlamaForCausalLM

    torch.manual_seed(0)
    sizes = {"hidden_size": 2048, "intermediate_size": 5632, "num_hidden_layers": 22}
    config = LlamaConfig(**sizes, num_attention_heads=32, num_key_value_heads=4, vocab_size=32000)
    with torch.device("cuda"):
        llama, tokens = LlamaForCausalLM(config).bfloat16(), torch.randint(32000, (1, 16))
    if not os.listdir(folder):
        llama.save_pretrained(folder)
    weights = {name: each.clone() for name, each in llama.state_dict().items()}
    torch.set_grad_enabled(False)
    logits = llama(tokens).logits

    def is_same(other: Any) -> bool:
        return all(torch.equal(each, weights[name]) for name, each in other.state_dict().items())

    def load() -> Any:
        return LlamaForCausalLM.from_pretrained(folder, device_map="cuda", dtype=torch.bfloat16)

    show("model.cpu().cuda()", lambda: llama.cpu().cuda(), is_same, 3)
    show("from_pretrained", load, is_same, 3)
    accelerate.cpu_offload(llama.cpu(), torch.device("cuda"))
    show("cpu_offload", lambda: llama(tokens).logits, logits.equal, 3)


def output_of(*line: str) -> list[str]:
    return subprocess.run(line, stdout=subprocess.PIPE, text=True, check=True).stdout.splitlines()


def compare(line: list[str], rounds: int = 1) -> None:
    times: dict[str, tuple[list[float], list[float]]] = collections.defaultdict(lambda: ([], []))
    for side in [0, 1, 1, 0] * (rounds // 2) or [0, 1]:
        for result in output_of(*EXEC * side, *line):
            name, milliseconds = result.rsplit(" ", 1)
            times[name][side].append(float(milliseconds))
    for name, sides in times.items():
        plain, ours = map(statistics.median, sides)
        aim = next((aim for word, aim in AIMS.items() if word in name), 5)
        print(
            f"  {name:20} {plain:9.2f} {ours:9.2f} {plain / ours:7.2f} ×, aim {aim:.2f}", flush=True
        )


def sizes(program: str) -> None:
    cores = sorted(os.sched_getaffinity(0))
    print("In µs: the driver, and exec. Then exec less 1 µs (aim 1.05), and the control, as ratios")
    for count in [each for each in (1, 2, 4, 16) if each <= len(cores)]:
        print(f"On {count} cores")
        chosen = ",".join(map(str, cores[:count]))
        for result in output_of("taskset", "-c", chosen, *EXEC, program, "sizes"):
            name, *times = result.rsplit(" ", 3)
            plain, ours, control = (float(each) * 1e3 for each in times)
            ratios = f"{(ours - 1) / plain:6.2f} {control / plain:6.2f}"
            print(f"  {name:40} {plain:9.1f} {ours:9.1f} {ratios}", flush=True)


def main(parts: list[str]) -> None:
    with tempfile.TemporaryDirectory() as scratch:
        program, source = f"{scratch}/unmodified", str(Path(__file__).with_suffix(".cu"))
        if {"programs", "sizes"} & set(parts):
            output_of("nvcc", "-O2", "-std=c++17", "-arch=native", source, "-lcuda", "-o", program)
        print("In ms: plain, under exec, and the gain", flush=True)
        if "programs" in parts:
            compare([program])
            compare([program, "launches"], rounds=4)
        if "arrays" in parts:
            compare([sys.executable, __file__, "--arrays"])
        if "model" in parts:
            compare([sys.executable, __file__, "--model", tempfile.mkdtemp(dir=scratch)])
        if "sizes" in parts:
            sizes(program)


if __name__ == "__main__":
    match sys.argv[1:]:
        case ["--arrays"]:
            arrays()
        case ["--model", model_folder]:
            model(model_folder)
        case chosen_parts:
            main(chosen_parts or ["programs", "arrays", "model", "sizes"])
