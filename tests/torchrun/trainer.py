"""What each rank serves."""

import os
import threading

import torch


class Trainer:
    def __init__(self, lr: float):
        torch.distributed.init_process_group("gloo")
        torch.manual_seed(0)
        self._model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(2, 1, bias=False))
        self._optimizer = torch.optim.SGD(self._model.parameters(), lr)

    def identify(self):
        return torch.distributed.get_rank(), os.getpid()

    def step(self, inputs, targets):
        self._optimizer.zero_grad()
        torch.nn.functional.mse_loss(self._model(inputs), targets).backward()
        self._optimizer.step()

    def weights(self):
        return self._model.module.weight[0].tolist()

    def add_up(self, action):
        """A rank that does not "add" leaves the others in their collective."""
        if action == "raise":
            raise ValueError("bad shard")
        if action == "wait":
            print("waiting", flush=True)
            threading.Event().wait()
        torch.distributed.all_reduce(torch.ones(1))
