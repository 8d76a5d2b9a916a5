"""Two ranks that call two groups in opposite orders, and so hang until their timeout. It needs no GPU."""

from datetime import timedelta

import torch
import torch.distributed as dist

dist.init_process_group("gloo")
first, second = (dist.new_group(timeout=timedelta(seconds=8)) for _ in range(2))
numbers = torch.ones(4)
if dist.get_rank() == 0:
    dist.all_reduce(numbers, group=first)
dist.broadcast(numbers, 0, group=second)
if dist.get_rank() == 1:
    dist.all_reduce(numbers, group=first)
