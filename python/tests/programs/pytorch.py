"""Copies beside graphs, `torch.compile` and forked workers."""

import sys
import threading

import torch

torch.manual_seed(0)
x = torch.randint(0, 100, (2048, 4096)).float()
on_gpu = x.cuda()
assert torch.equal((on_gpu + 1).cpu(), x + 1)

# A copy comes after its stream's work, and a temporary may go once the call returns.
with torch.cuda.stream(torch.cuda.Stream()):
    torch.cuda._sleep(10**8)
    doubled = (x * 2).to("cuda", non_blocking=True).add_(3)
    assert torch.equal(doubled.cpu(), x * 2 + 3)

results, side, out = [], torch.cuda.Stream(), torch.empty_like(on_gpu)
torch.cuda.synchronize()


def copy_beside():
    with torch.cuda.stream(side):
        out.copy_(x, non_blocking=True)
        results.append(True)


graph = torch.cuda.CUDAGraph()
with torch.cuda.graph(graph):
    tripled = on_gpu * 3
    beside = threading.Thread(target=copy_beside)
    beside.start()
    beside.join()
    tripled += 1
torch.cuda.synchronize()
assert results and torch.equal(out.cpu(), x)
for step in range(3):
    on_gpu.copy_(x + step)
    graph.replay()
    assert torch.equal(tripled.cpu(), (x + step) * 3 + 1)

loader = torch.utils.data.DataLoader(x, 512, num_workers=2, multiprocessing_context="fork")
assert torch.equal(torch.cat([batch.cuda() for batch in loader]).cpu(), x)

if "compile" in sys.argv:
    assert torch.equal(torch.compile(lambda t: t * 2 + 1)(x.cuda()).cpu(), x * 2 + 1)
print("PASS")
