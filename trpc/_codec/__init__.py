"""Values to CBOR plus raw buffers, and back."""

from .cbor import load_cbor
from .decoder import Decoder, Received, pin_device
from .encoder import Encoder
from .exceptions import RemoteException
from .parcel import Parcel, SharedBuffer, keep_freed_heap
from .recycling import Recycler
from .registry import register
from .signatures import Admitted
from .unregistered import Unregistered

__all__ = [
    "Admitted",
    "Decoder",
    "Encoder",
    "Parcel",
    "Received",
    "Recycler",
    "RemoteException",
    "SharedBuffer",
    "Unregistered",
    "keep_freed_heap",
    "load_cbor",
    "pin_device",
    "register",
]
