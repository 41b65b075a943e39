"""Values to CBOR plus raw buffers, and back."""

from .cbor import load_cbor
from .decoder import Decoder, Received
from .encoder import Encoder
from .parcel import Block, Parcel, allocate
from .registry import register
from .signatures import Admitted
from .tags import FEATURES
from .unregistered import Unregistered

__all__ = [
    "FEATURES",
    "Admitted",
    "Block",
    "Decoder",
    "Encoder",
    "Parcel",
    "Received",
    "Unregistered",
    "allocate",
    "load_cbor",
    "register",
]
