"""Decodes and augments images. All randomness comes from the generator that is passed in."""

import io
import math
import warnings
from pathlib import Path
from random import Random

import numpy as np
from PIL import Image, ImageEnhance, ImageFilter, ImageOps, UnidentifiedImageError

from mpcl.train.data.records import Picture, UnreadableError, stable_id

MAX_PIXELS = 2**27
MAX_IMAGE_BYTES = 2**28
SUFFIXES = ("jpg", "jpeg", "png", "webp", "avif", "gif", "bmp", "tif", "tiff", "ppm", "pgm")
_FORMATS = ("JPEG", "PNG", "WEBP", "GIF", "BMP", "TIFF", "PPM", "AVIF")


def open_image(picture: Picture, side: int) -> tuple[Image.Image, int]:
    """The upright RGB image and its id. A JPEG is decoded no finer than `side` pixels need."""
    if picture.flaw:
        raise UnreadableError(picture.flaw)
    if isinstance(picture.content, np.ndarray):
        return Image.fromarray(picture.content), stable_id(picture.content.tobytes())
    try:
        content = _read_file(picture) if picture.content is None else picture.content
        if not content:
            raise ValueError("the image is missing or empty")
        return _decode(content, side), stable_id(content)
    except UnidentifiedImageError:
        raise UnreadableError(f"{picture.name} is not an image in a known format") from None
    except Exception as error:  # Pillow's decoders raise many types on damaged files.
        cause = getattr(error, "strerror", None) or error
        raise UnreadableError(f"{picture.name}: {cause}") from None


def _read_file(picture: Picture) -> bytes:
    # open_clip resolves paths from the working folder, and Windows writes backslashes.
    for name in (picture.name, picture.name.replace("\\", "/")):
        for path in (picture.folder / name, Path(name)):
            if path.is_file():
                if path.stat().st_size > MAX_IMAGE_BYTES:
                    raise ValueError(f"larger than the limit of {MAX_IMAGE_BYTES:,} bytes")
                return path.read_bytes()
    raise FileNotFoundError(f"no such file in {picture.folder} or the working folder")


def _decode(content: bytes, side: int) -> Image.Image:
    with warnings.catch_warnings(action="ignore", category=Image.DecompressionBombWarning):
        image: Image.Image = Image.open(io.BytesIO(content), formats=_FORMATS)
    if image.width * image.height > MAX_PIXELS:
        raise ValueError(f"{image.width}x{image.height} is over the limit of {MAX_PIXELS:,} pixels")
    image.draft("RGB", (side, side))
    ImageOps.exif_transpose(image, in_place=True)
    if image.mode.startswith("I"):  # 16 bits, which Pillow would clip to white
        image = Image.fromarray((np.asarray(image) >> 8).clip(0, 255).astype(np.uint8))
    if image.has_transparency_data:
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    return image.convert("RGB")


def centre_crop(image: Image.Image, size: int) -> Image.Image:
    return ImageOps.fit(image, (size, size), Image.Resampling.BICUBIC)


def random_crop(
    image: Image.Image, size: int, scale: tuple[float, float], random: Random
) -> Image.Image:
    """A share of the area within `scale`, with sides from 3:4 to 4:3, as far as it fits."""
    area = image.width * image.height * random.uniform(*scale)
    aspect = (4 / 3) ** random.uniform(-1, 1)
    width, height = math.sqrt(area * aspect), math.sqrt(area / aspect)
    shrink = min(1, image.width / width, image.height / height)
    width, height = max(1, round(width * shrink)), max(1, round(height * shrink))
    left, top = random.randint(0, image.width - width), random.randint(0, image.height - height)
    box = (left, top, left + width, top + height)
    return image.resize((size, size), Image.Resampling.BICUBIC, box)


def distort(image: Image.Image, strength: float, random: Random) -> Image.Image:
    """SwAV's mirroring, colour distortion, greying and blur. Strength 0 only mirrors."""
    if random.random() < 0.5:
        image = ImageOps.mirror(image)
    if strength == 0:
        return image
    if random.random() < 0.8:
        for enhancer in (ImageEnhance.Brightness, ImageEnhance.Contrast, ImageEnhance.Color):
            image = enhancer(image).enhance(1 + 0.8 * strength * random.uniform(-1, 1))
        hsv = np.array(image.convert("HSV"))
        hsv[..., 0] += round(256 * 0.2 * strength * random.uniform(-1, 1)) % 256
        image = Image.frombytes("HSV", image.size, hsv.tobytes()).convert("RGB")
    if random.random() < 0.2:
        image = image.convert("L").convert("RGB")
    if random.random() < 0.5:
        # The usual radii are for crops of 224 pixels.
        image = image.filter(ImageFilter.GaussianBlur(random.uniform(0.1, 2) * image.width / 224))
    return image
