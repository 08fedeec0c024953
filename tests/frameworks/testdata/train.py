"""An ordinary training script, which knows nothing of gpu-shared."""

import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

layers = [nn.Conv2d(3, 8, 3), nn.BatchNorm2d(8), nn.ReLU(), nn.Flatten(), nn.Linear(7200, 10)]
model = nn.Sequential(*layers).cuda()
optimiser = torch.optim.AdamW(model.parameters())
data = TensorDataset(torch.randn(64, 3, 32, 32), torch.randint(10, (64,)))


def epoch() -> int:
    steps = 0
    for images, labels in DataLoader(data, 8, num_workers=2, pin_memory=True):
        optimiser.zero_grad()
        guesses = model(images.cuda(non_blocking=True))
        nn.functional.cross_entropy(guesses, labels.cuda()).backward()
        optimiser.step()
        steps += 1
    torch.cuda.synchronize()
    return steps


print(f"trained {epoch()} steps of {torch.cuda.mem_get_info()[1] >> 20}Mi")
held = []
try:
    while True:
        held.append(torch.empty(400 << 20, dtype=torch.uint8, device="cuda"))
except torch.OutOfMemoryError:
    print(f"out of memory after {len(held)} tensors")
held.clear()
print(f"trained {epoch()} steps more")
