"""Linux's system calls for shared memory and for watching a process, through the C library.

Python's own wrappers exist only if the headers that it was built against had the calls, and
conda-forge builds against old ones. The numbers here are the kernel's, on every architecture.
"""

import ctypes
import errno
import fcntl
import mmap
import os
import sys

_MFD_CLOEXEC, _MFD_ALLOW_SEALING = 1, 2
_F_ADD_SEALS, _F_GET_SEALS = 1033, 1034
_F_SEAL_SEAL, _F_SEAL_SHRINK, _F_SEAL_GROW, _F_SEAL_FUTURE_WRITE = 1, 2, 4, 16
_MAP_FIXED = 0x10
_PROT_NONE, _READ_WRITE = 0, mmap.PROT_READ | mmap.PROT_WRITE
_MREMAP_MAYMOVE, _MREMAP_FIXED = 1, 2
_SYS_PIDFD_OPEN = 434

_libc = ctypes.CDLL(None, use_errno=True)
_libc.mmap.restype = ctypes.c_ssize_t
_libc.mmap.argtypes = [ctypes.c_void_p, ctypes.c_size_t, *[ctypes.c_int] * 3, ctypes.c_long]

is_available = sys.platform == "linux" and hasattr(_libc, "memfd_create")
if is_available:
    _libc.mremap.restype = ctypes.c_ssize_t


def _checked(result: int) -> int:
    if result == -1:
        raise OSError(code := ctypes.get_errno(), os.strerror(code))
    return result


def create_sealed_memory(size: int) -> int:
    """A memfd whose size nobody can change."""
    if not is_available:
        raise OSError(errno.ENOSYS, "this system has no memfd")
    fd = _checked(_libc.memfd_create(b"trpc", _MFD_CLOEXEC | _MFD_ALLOW_SEALING))
    try:
        os.ftruncate(fd, size)
        fcntl.fcntl(fd, _F_ADD_SEALS, _F_SEAL_SHRINK | _F_SEAL_GROW)
    except OSError:
        os.close(fd)
        raise
    return fd


def add_last_seal(fd: int, *, is_read_only: bool) -> None:
    """With `is_read_only`, only the mappings that exist already can write to the file."""
    fcntl.fcntl(fd, _F_ADD_SEALS, _F_SEAL_SEAL | (_F_SEAL_FUTURE_WRITE if is_read_only else 0))


def can_shrink(fd: int) -> bool:
    return not fcntl.fcntl(fd, _F_GET_SEALS) & _F_SEAL_SHRINK


def map_file(fd: int, *, is_private: bool = False) -> mmap.mmap:
    """All of a file, at no cost in descriptors.

    Before Python 3.13, `mmap.mmap(fd, ...)` keeps a duplicate of `fd` for as long as any array
    uses the memory. So the file is mapped over an anonymous mapping, whose object then unmaps it.
    """
    memory = mmap.mmap(-1, os.fstat(fd).st_size, flags=mmap.MAP_PRIVATE)
    flags = (mmap.MAP_PRIVATE if is_private else mmap.MAP_SHARED) | _MAP_FIXED
    _checked(_libc.mmap(_address_of(memory), len(memory), _READ_WRITE, flags, fd, 0))
    return memory


def map_spare(fd: int, size: int) -> int:
    """The address of a private mapping of a file. With no access, it counts as no memory."""
    return _checked(_libc.mmap(None, size, _PROT_NONE, mmap.MAP_PRIVATE, fd, 0))


def move_spare(spare: int, memory: mmap.mmap) -> None:
    """Put a spare mapping in the place of `memory`'s, in one step for all threads."""
    start, size = ctypes.c_void_p(spare), ctypes.c_size_t(len(memory))
    target = ctypes.c_void_p(_address_of(memory))
    _checked(_libc.mprotect(start, size, _READ_WRITE))
    _checked(_libc.mremap(start, size, size, _MREMAP_MAYMOVE | _MREMAP_FIXED, target))


def unmap(address: int, size: int) -> None:
    _checked(_libc.munmap(ctypes.c_void_p(address), ctypes.c_size_t(size)))


def _address_of(memory: mmap.mmap) -> int:
    return ctypes.addressof(ctypes.c_char.from_buffer(memory))


def open_pidfd(pid: int) -> int | None:
    """A descriptor that turns readable when the process ends, where the system has such."""
    fd: int = _libc.syscall(*map(ctypes.c_long, (_SYS_PIDFD_OPEN, pid, 0))) if is_available else -1
    return None if fd == -1 else fd
