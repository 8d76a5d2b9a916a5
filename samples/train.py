"""Trains a small transformer on random tokens, in batches of varying length."""

import torch
from torch import nn

torch.manual_seed(0)
layer = nn.TransformerEncoderLayer(512, 8, batch_first=True)
model = nn.Sequential(nn.Embedding(32000, 512), nn.TransformerEncoder(layer, 4), nn.Linear(512, 32000)).cuda()
optimizer = torch.optim.AdamW(model.parameters())

losses = []
for length in [256, 384, 320, 512, 448, 512]:
    tokens = torch.randint(32000, (16, length), device="cuda")
    loss = nn.functional.cross_entropy(model(tokens).flatten(0, 1), tokens.flatten())
    loss.backward()
    optimizer.step()
    optimizer.zero_grad()
    losses.append(loss.item())
print(f"Trained for {len(losses)} steps")
