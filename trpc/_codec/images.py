"""PIL's images, as raw pixels: no file format is parsed. Imported only once one is met."""

from fractions import Fraction
from typing import Any

from PIL import Image, ImageFile
from PIL.PngImagePlugin import iTXt
from PIL.TiffImagePlugin import IFDRational

from . import tags
from .tags import Unbuildable, Unsendable, expect

_BITS_PER_PIXEL = {mode: len(Image.new(mode, (8, 1)).tobytes()) for mode in Image.MODES}
# Pillow allocates for each row, even if the rows are empty.
_LONGEST_EMPTY_SIDE = 1024


def is_array(value: Any) -> bool:
    return False


def take_apart_other(value: Any) -> tuple[int, list[Any]] | None:
    kind = type(value)
    # What `Image.open` gives differs from a plain image only in where its pixels come from.
    if kind is Image.Image or isinstance(value, ImageFile.ImageFile):
        return tags.IMAGE, _image_parts(value)
    if kind is IFDRational:  # as a photo's dpi is
        return tags.IMAGE_INFO, ["rational", value.numerator, value.denominator]
    if kind is iTXt:
        return tags.IMAGE_INFO, ["text", str(value), value.lang, value.tkey]
    return None


def _image_parts(image: Any) -> list[Any]:
    try:
        # First, since it loads the file, which may change the mode, the size and the info.
        pixels = image.tobytes()
        is_animated = getattr(image, "is_animated", False)
    except Exception as error:  # each of Pillow's decoders has errors of its own
        problem = f"an image that cannot be read ({error!r})"
        raise Unsendable(problem, "check its file, and call .load() while that is open") from error
    if is_animated:
        cure = "send .copy() for the current frame, a list of such copies, or the file's bytes"
        raise Unsendable("an image of several frames", cure)
    palette = None
    if image.mode in ("P", "PA") and (colours := image.getpalette(None)):
        palette = [bytes(colours), image.im.getpalettemode()]
    return [image.mode, *image.size, pixels, palette, image.info, image.format]


def rebuild(
    mode: Any, width: Any, height: Any, pixels: Any, palette: Any, info: Any, format: Any
) -> Any:
    # Pillow would allocate the image before it looks at the pixels.
    size = expect(int, width), expect(int, height)
    row_size = (size[0] * _BITS_PER_PIXEL[expect(str, mode)] + 7) // 8
    if row_size * size[1] != len(expect(bytes, pixels)):
        raise ValueError("an image's size and its pixels disagree")
    if not pixels and max(size) > _LONGEST_EMPTY_SIDE:
        problem = f"an image with no pixels has a side of more than {_LONGEST_EMPTY_SIDE}"
        raise Unbuildable(f"{problem}; send its size")
    image = Image.frombytes(mode, size, pixels)
    if palette is not None:
        colours, palette_mode = expect(list, palette)
        image.putpalette(expect(bytes, colours), expect(str, palette_mode))
    image.info = expect(dict, info)
    image.format = None if format is None else expect(str, format)
    return image


def rebuild_info(*parts: Any) -> Any:
    match parts:
        case ["rational", int() | float() | Fraction() as numerator, int(denominator)]:
            # Dividing long numbers is slow.
            if any(part > 2**64 or part < -(2**64) for part in parts[1:]):
                raise ValueError("a rational has a part of more than 64 bits")
            return IFDRational(numerator, denominator)
        case ["text", str(text), None | str() as language, None | str() as key]:
            return iTXt(text, language, key)
    raise ValueError("a value of an image's info has no form that is known here")
