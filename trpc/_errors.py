"""The tree of errors.

RPCError
├── RPCRemoteError
│   ├── RPCStreamingError
│   └── RPCMethodNotFound
├── RPCTimeout          (a TimeoutError)
├── RPCCancelled
├── RPCConnectionLost   (a ConnectionError)
├── RPCOverloaded
├── RPCAuthError
└── RPCEncodeError
"""


class RPCError(Exception):
    """The base of every error of trpc's.

    `cause` is the exception behind it, and `traceback` the remote traceback as text.
    """

    def __init__(
        self, message: str = "", cause: BaseException | None = None, traceback: str | None = None
    ) -> None:
        # Not super(): the next class may be the cause's, whose constructor takes anything at all.
        BaseException.__init__(self, message)
        self.cause = cause
        self.traceback = traceback
        if traceback:
            self.add_note(f"\nIn the remote process:\n{traceback.rstrip()}")


class RPCRemoteError(RPCError):
    """The handler raised. `cause` is its exception, or a stand-in that names the type.

    It is also an instance of the cause's class, so `except ValueError` works. That is not so for
    trpc's own errors, groups, StopIteration, StopAsyncIteration, and all that is no Exception.
    """


class RPCStreamingError(RPCRemoteError):
    """A stream's handler failed, or the verb does not fit the method."""


class RPCMethodNotFound(RPCRemoteError):
    """The service offers no such method."""


class RPCTimeout(RPCError, TimeoutError):
    """The call's time ran out. Its handler is cancelled."""


class _Interrupted(RPCError):
    def __init__(
        self,
        message: str = "",
        cause: BaseException | None = None,
        traceback: str | None = None,
        *,
        may_have_run: bool = True,
    ) -> None:
        super().__init__(message, cause, traceback)
        self.may_have_run = may_have_run


class RPCCancelled(_Interrupted):
    """The server shut down, or the client closed. A retry is safe unless `may_have_run`."""


class RPCConnectionLost(_Interrupted, ConnectionError):
    """The peer died or failed, or none came. A retry is safe unless `may_have_run`."""


class RPCOverloaded(RPCError):
    """The call was refused, and is safe to retry."""

    # Set if a call raised it. A handler that passes it on has itself run, so a retry is not safe.
    _from_a_call = False


class RPCAuthError(RPCError):
    """The keys differ, or one side has none."""


class RPCEncodeError(RPCError):
    """A value cannot be sent or rebuilt, or is past a limit."""


class ProtocolError(Exception):
    """The peer sent what no trpc peer would, and is dropped."""
