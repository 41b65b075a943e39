"""The window fills a link, and keeps little waiting in front of it."""

from collections import deque

import pytest

from trpc._protocol.chunk_window import LARGEST, SMALLEST, ChunkWindow
from trpc._protocol.outbox import CHUNK_SIZE


def simulate(window, rate, round_trip, now=0.0, chunks=1024):
    """The share of the link's rate that was used, the last chunk's wait, and the time."""
    acknowledgements, began, link_free_at = deque(), now, now
    for _ in range(chunks):
        while window.is_full():
            window.acknowledge(CHUNK_SIZE, now := acknowledgements.popleft())
        window.spend(CHUNK_SIZE, now)
        link_free_at = max(link_free_at, now) + CHUNK_SIZE / rate
        acknowledgements.append(link_free_at + round_trip)
        assert window.in_flight <= LARGEST + CHUNK_SIZE
    wait = link_free_at - now
    for now in acknowledgements:
        window.acknowledge(CHUNK_SIZE, now)
    return chunks * CHUNK_SIZE / rate / (now - began), wait, now


@pytest.mark.parametrize(("rate", "round_trip"), [(2e9, 0.01), (1e8, 0.1), (1e9, 0.003)])
def test_it_fills_a_long_link_and_delays_a_small_call_by_about_a_round_trip(rate, round_trip):
    share, wait, _ = simulate(ChunkWindow(), rate, round_trip)
    assert share > 0.8
    assert wait < 1.5 * round_trip


@pytest.mark.parametrize(("rate", "round_trip"), [(2e9, 0.0001), (1e7, 0.001)])
def test_it_stays_small_on_a_short_link_however_fast(rate, round_trip):
    simulate(window := ChunkWindow(), rate, round_trip)
    assert window.size == SMALLEST


def test_it_is_bounded_and_shrinks_when_the_link_slows_down():
    *_, now = simulate(window := ChunkWindow(), 1e11, 0.1)
    assert window.size == LARGEST
    simulate(window, 1e6, 0.1, now)
    assert window.size == SMALLEST
