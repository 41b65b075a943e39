"""The smallest engines that a user could write, for tests to serve and to subclass."""

import dataclasses

import trpc
from gpu_worker import Delta

ENGINE_THREAD = "gpu_worker engine"


class Bare:
    """Only the two methods that an engine must have. It counts down from the prompt's token."""

    def __init__(self):
        self.left = {}

    def add_request(self, request):
        self.request = request
        self.left[request.id] = request.prompt_token_ids[0]

    def step(self):
        news = {id: Delta(f"{n} ", [n], None if n else "stop") for id, n in self.left.items()}
        self.left = {id: n - 1 for id, n in self.left.items() if n}
        return news


@dataclasses.dataclass
class Point:
    x: int


class Geometry:
    @trpc.endpoint
    def moved(self, point: Point) -> Point:
        return Point(point.x + 1)
