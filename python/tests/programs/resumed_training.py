"""Trains for 12 steps, saves after every third, and resumes from its checkpoint if there is one.

Arguments: the checkpoint's name, and a step after which it is killed during the save. It prints a
digest of its final state.
"""

import hashlib
import os
import signal
import sys
import time

import torch

import gpuferry

path, killed_after = sys.argv[1], int(sys.argv[2])
device = torch.device(str(gpuferry.get_device()))
torch.use_deterministic_algorithms(True)
torch.manual_seed(0)
layers = [torch.nn.Linear(64, 64), torch.nn.BatchNorm1d(64), torch.nn.Dropout()]
model = torch.nn.Sequential(*layers, torch.nn.Linear(64, 64)).to(device)
model[3].weight = model[0].weight
# It makes a save long enough to be killed in.
model.register_buffer("large", torch.zeros(16 << 20, device=device))
optimizer = torch.optim.AdamW(model.parameters(), 0.01)
scheduler = torch.optim.lr_scheduler.MultiStepLR(optimizer, [4, 8])
generator = (
    torch.cuda.default_generators[device.index] if model.large.is_cuda else torch.default_generator
)
step, saving = 0, None

if os.path.exists(path):
    checkpoint = gpuferry.load(path, out={"model": model.state_dict()})
    optimizer.load_state_dict(checkpoint["optimizer"])
    scheduler.load_state_dict(checkpoint["scheduler"])
    generator.set_state(checkpoint["random"])
    step = checkpoint["step"]
print(step, flush=True)

while step < 12:
    x = torch.randn(32, 64, device=device)
    optimizer.zero_grad()
    loss = (model(x) - x).square().mean()
    loss.backward()
    optimizer.step()
    scheduler.step()
    model.large += loss.detach()
    step += 1
    if step % 3 == 0:
        if saving is not None:
            saving.result()
        parts = {"model": model, "optimizer": optimizer, "scheduler": scheduler}
        state = {name: part.state_dict() for name, part in parts.items()}
        saving = gpuferry.save_async(path, state | {"random": generator.get_state(), "step": step})
    if step == killed_after:
        time.sleep(0.002)
        os.kill(os.getpid(), signal.SIGKILL)

moments = [value for state in optimizer.state.values() for value in state.values()]
final = [tensor.cpu().numpy().tobytes() for tensor in [*model.state_dict().values(), *moments]]
print(hashlib.sha256(b"".join(final)).hexdigest())
