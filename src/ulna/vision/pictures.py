"""Opens any picture as upright 8-bit RGB."""

import io
import os
from typing import IO, TypeAlias

import numpy as np
from numpy.typing import NDArray
from PIL import Image, ImageOps, UnidentifiedImageError

from ulna.errors import InputError

PictureLike: TypeAlias = str | os.PathLike[str] | bytes | IO[bytes] | Image.Image | NDArray[np.uint8]


def open_picture(picture: PictureLike) -> Image.Image:
    """A new RGB picture, as a viewer would show it: turned by its EXIF tag, and on white where it is transparent.

    Args:
        picture: A path, a file's bytes, a binary file, a Pillow image, or a uint8 array [height, width(, channels)].

    Raises:
        InputError: It is missing, damaged, or not a picture.
    """
    name = picture if isinstance(picture, str | os.PathLike) else getattr(picture, "name", "the picture")
    if isinstance(picture, np.ndarray):
        picture = _from_array(picture)
    elif isinstance(picture, bytes | bytearray):
        picture = io.BytesIO(picture)
    elif not (isinstance(picture, str | os.PathLike | Image.Image) or hasattr(picture, "read")):
        raise InputError(
            f"a picture is a path, bytes, a file, a Pillow image or an array, not {type(picture).__name__}"
        )
    try:
        if isinstance(picture, Image.Image):
            return _as_shown(picture)
        with Image.open(picture) as opened:
            return _as_shown(opened)
    except UnidentifiedImageError:
        raise InputError(f"cannot read {name}: it is not in a picture format that Pillow knows") from None
    except Exception as error:  # Pillow's decoders raise many types for a damaged file.
        raise InputError(f"cannot read {name}: {getattr(error, 'strerror', None) or error}") from None


def _from_array(pixels: NDArray) -> Image.Image:
    if pixels.dtype != np.uint8 or pixels.ndim < 2 or pixels.shape[2:] not in ((), (1,), (3,), (4,)):
        given = f"{pixels.dtype}{list(pixels.shape)}"
        raise InputError(f"a picture's array must be uint8[height, width] with 1, 3 or 4 channels last, not {given}")
    return Image.fromarray(pixels[..., 0] if pixels.shape[2:] == (1,) else pixels)


def _as_shown(picture: Image.Image) -> Image.Image:
    if not picture.width or not picture.height:
        raise ValueError("it has no pixels")
    is_tiff = picture.format == "TIFF"  # Other formats' 16 bits may come as Pillow's 32-bit mode.
    picture = ImageOps.exif_transpose(picture)
    if picture.mode == "F" or (picture.mode == "I" and is_tiff):
        raise ValueError("its pixels have no set range; save it with unsigned pixels of 8 or 16 bits")
    if picture.mode.startswith("I"):
        # Pillow's own conversion clips 16-bit grey at 255, which leaves it nearly all white.
        picture = Image.fromarray((np.asarray(picture).clip(0, 65535) >> 8).astype(np.uint8))
    if picture.has_transparency_data:
        picture = Image.alpha_composite(Image.new("RGBA", picture.size, "white"), picture.convert("RGBA"))
    return picture.convert("RGB")
