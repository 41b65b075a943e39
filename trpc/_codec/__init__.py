"""Values to CBOR plus raw buffers, and back."""

from .cbor import load_cbor
from .decoder import Decoder, Received, pin_device
from .encoder import Encoder
from .exceptions import RemoteException
from .parcel import Block, Parcel, allocate
from .registry import register
from .signatures import Admitted
from .unregistered import Unregistered

__all__ = [
    "Admitted",
    "Block",
    "Decoder",
    "Encoder",
    "Parcel",
    "Received",
    "RemoteException",
    "Unregistered",
    "allocate",
    "load_cbor",
    "pin_device",
    "register",
]
