"""Values to CBOR plus raw buffers, and back."""

from .cbor import load_cbor
from .decoder import Decoder, Received, pin_device
from .encoder import Encoder
from .exceptions import RemoteException
from .parcel import Parcel, SharedBuffer, allocate
from .registry import register
from .signatures import Admitted
from .unregistered import Unregistered

__all__ = [
    "Admitted",
    "Decoder",
    "Encoder",
    "Parcel",
    "Received",
    "RemoteException",
    "SharedBuffer",
    "Unregistered",
    "allocate",
    "load_cbor",
    "pin_device",
    "register",
]
