"""Decoding pictures to arrays of one shape, and data augmentation."""

import contextlib
import io
import statistics
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor

import numpy as np
from PIL import Image, ImageOps, UnidentifiedImageError

from mlxcluster.arrays import Host
from mlxcluster.data.labelled import ImageShape, Picture
from mlxcluster.errors import InputError, first_line

USUAL_SIDE = 224
# Pillow would run Ghostscript for some others.
_FORMATS = ("JPEG", "PNG", "BMP", "GIF", "TIFF", "WEBP", "PPM")


def natural_shape(sample: Host | Sequence[Picture]) -> ImageShape:
    """The pictures' shape if they share a small one, or else a square that enlarges few."""
    if isinstance(sample, np.ndarray):
        return ImageShape(*sample.shape[1:])
    sizes, channels = [], 1
    for picture in sample:
        with _opened(picture) as image:
            sizes.append(image.size[::-1])
            channels = channels if Image.getmodebase(image.mode) == "L" else 3
    if len(set(sizes)) == 1 and max(sizes[0]) <= USUAL_SIDE:
        return ImageShape(sizes[0][0], sizes[0][1], channels)
    side = min(USUAL_SIDE, statistics.median_low(min(size) for size in sizes))
    return ImageShape(side, side, channels)


def decode(pictures: Host | Sequence[Picture], shape: ImageShape) -> Host:
    """Decode to uint8. Each picture is scaled to cover the shape, and centre-cropped."""
    if isinstance(pictures, np.ndarray) and pictures.shape[1:] == shape:
        return pictures
    decoded = np.empty((len(pictures), *shape), np.uint8)

    def fill(i: int) -> None:
        if isinstance(picture := pictures[i], np.ndarray):
            plain = picture[..., 0] if picture.shape[-1] == 1 else picture
            decoded[i] = _fit(Image.fromarray(plain), shape)
            return
        with _opened(picture) as image:
            image.draft(None, (2 * max(shape), 2 * max(shape)))  # A large JPEG decodes smaller.
            decoded[i] = _fit(ImageOps.exif_transpose(image), shape)

    with ThreadPoolExecutor() as pool:
        list(pool.map(fill, range(len(pictures))))
    return decoded


def jitter(pixels_nhwc: Host, chance_n3: Host, *, flip: bool) -> Host:
    """Each image shifted at random by up to a tenth of its side, and perhaps flipped."""
    n, height, width, _ = pixels_nhwc.shape

    def moved(side: int, chance_n: Host) -> Host:
        most = side // 10
        shift_n = (chance_n * (2 * most + 1)).astype(int) - most
        return np.clip(np.arange(side) + shift_n[:, None], 0, side - 1)

    rows, columns = moved(height, chance_n3[:, 0]), moved(width, chance_n3[:, 1])
    if flip:
        columns = np.where(chance_n3[:, 2:] < 0.5, columns[:, ::-1], columns)
    return pixels_nhwc[np.arange(n)[:, None, None], rows[:, :, None], columns[:, None, :]]


def _fit(image: Image.Image, shape: ImageShape) -> Host:
    if image.mode.startswith("I"):  # 16 bits, which Pillow would clip rather than scale.
        image = Image.fromarray((np.asarray(image) >> 8).astype(np.uint8))
    if image.has_transparency_data:  # As a viewer shows it.
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    image = image.convert("L" if shape.channels == 1 else "RGB")
    return np.asarray(ImageOps.fit(image, (shape.width, shape.height))).reshape(shape)


@contextlib.contextmanager
def _opened(picture: Picture) -> Iterator[Image.Image]:
    content = picture.content
    try:
        file = io.BytesIO(content) if isinstance(content, bytes) else content
        with Image.open(file, formats=_FORMATS) as image:
            yield image
    except UnidentifiedImageError:
        raise InputError(f"{picture.where} is no image that can be read. Remove it.") from None
    except (OSError, ValueError, SyntaxError, Image.DecompressionBombError) as error:
        raise InputError(f"Cannot read {picture.where}: {first_line(error)}. Remove it.") from error
