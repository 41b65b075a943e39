"""One request's tries at one worker after another: which failures move it on, and which end it."""

import contextlib
import logging
from collections.abc import Iterator, Sequence
from typing import Any

import trpc

from .balancer import Account, Booking
from .membership import Membership

logger = logging.getLogger("gpu_worker")


class Attempts:
    """Each `with` block is one try. It absorbs a failure that another worker can make good."""

    def __init__(self, members: Membership, max_migrations: int) -> None:
        self._members = members
        self._max_migrations = max_migrations
        self._failed: dict[Account, trpc.RPCError | None] = {}
        self._deaths = 0
        self._begun = False

    @contextlib.contextmanager
    def book(self, hashes: Sequence[int], length: int) -> Iterator[tuple[Any, Booking]]:
        """Try the worker at which the prompt costs least."""
        booking = self._members.balancer.choose(hashes, length, avoid=self._failed)
        if booking is None:
            raise self._nowhere_to_go()
        try:
            with self._try(booking.account) as client:
                yield client, booking
        finally:
            booking.close()
            self._members.notify()

    def borrow(self) -> contextlib.AbstractContextManager[Any]:
        """Try the least busy worker, for a call that is too small to book."""
        usable = [a for a in self._members.connected if a.available and a not in self._failed]
        if not usable:
            raise self._nowhere_to_go()
        return self._try(min(usable, key=lambda account: account.burden))

    def progressed(self) -> None:
        """Tokens flow, so workers that refused earlier are worth another try if this one dies."""
        self._begun = True
        self._failed.clear()

    @contextlib.contextmanager
    def _try(self, account: Account) -> Iterator[Any]:
        link = self._members.connected[account]
        failure: trpc.RPCError | None = None
        link.calls += 1
        try:
            yield link.client
        except trpc.RPCRemoteError as error:
            # The request's own fault. The caller should see what a worker would have shown.
            if isinstance(error.cause, ValueError | TypeError):
                raise error.cause from None
            raise
        except (trpc.RPCOverloaded, trpc.RPCCancelled, trpc.RPCConnectionLost) as error:
            failure = error
            if link.hung or (isinstance(error, trpc.RPCConnectionLost) and error.may_have_run):
                self._count_death(link.address, error)
            elif isinstance(error, trpc.RPCCancelled):
                link.refused(account)
        finally:
            link.calls -= 1
        self._failed[account] = failure

    def _count_death(self, address: str, error: trpc.RPCError) -> None:
        self._deaths += 1
        if self._deaths > self._max_migrations:
            raise ConnectionError(
                f"gave up on a request after {self._deaths} of its workers failed, the last at "
                f"{address} ({error}); the request itself may be the cause"
            ) from error
        logger.debug("Moving a request away from %s: %s", address, error)

    def _nowhere_to_go(self) -> Exception:
        failures = [error for error in self._failed.values() if error is not None]
        if overloaded := [error for error in failures if isinstance(error, trpc.RPCOverloaded)]:
            reason = f"every worker that is ready is full ({overloaded[-1]})"
        elif failures:
            reason = f"no worker is left to serve; the last one failed: {failures[-1]}"
        else:
            reason = self._members.why_none_serves()
        if self._begun:
            return ConnectionError(f"the answer broke off: {reason}")
        return trpc.RPCOverloaded(reason)
