"""Data-parallel training: a group of ranks, with `torch.distributed` between them.

python examples/data_parallel.py
"""

import os

import torch
import torch.distributed as dist
import trio

import trpc

RANKS = 2


class Trainer:
    def __init__(self, learning_rate):
        rank, size = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
        dist.init_process_group("gloo", os.environ["INIT_METHOD"], rank=rank, world_size=size)
        self._model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(3, 1, bias=False))
        self._optimizer = torch.optim.SGD(self._model.parameters(), learning_rate)

    def step(self, inputs, targets):
        loss = torch.nn.functional.mse_loss(self._model(inputs), targets)
        self._optimizer.zero_grad()
        loss.backward()  # the ranks average their gradients here
        self._optimizer.step()
        return loss.item()

    def state_dict(self):
        return dict(self._model.module.state_dict())


async def main():
    torch.manual_seed(0)
    truth = torch.tensor([[2.0], [-3.0], [0.5]])
    async with trpc.group(Trainer, RANKS, kwargs={"learning_rate": 0.1}) as ranks:
        for step in range(61):
            inputs = torch.randn(64, 3)
            shards = trpc.each(inputs.chunk(RANKS)), trpc.each((inputs @ truth).chunk(RANKS))
            losses = await ranks.step(*shards)
            if step % 20 == 0:
                print(f"step {step}: mean loss {sum(losses) / RANKS:.4f}")
        weights = await trpc.members(ranks)[0].client.state_dict()
    print("learned", [round(weight, 2) for weight in weights["weight"][0].tolist()])


if __name__ == "__main__":
    trio.run(main)
