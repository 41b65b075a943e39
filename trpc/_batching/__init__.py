"""`@trpc.batched`: callers send one item each, and the function gets them as lists.

decorator.py   `Batched`, the async function of one item that callers see
queue.py       collects the callers into batches, and gives each its outcome
turn_queue.py  the same, for a batch that a group has formed for all of its ranks
function.py    runs one given list of items, and splits the result
owners.py      whose task a batch is, and on which thread a plain function runs
errors.py      what the callers get of an error that the function raised
"""

from .decorator import Batched, batched

__all__ = ["Batched", "batched"]
