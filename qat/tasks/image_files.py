"""Decoding an image file to 8-bit RGB."""

from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from pathlib import Path

import numpy as np
from PIL import Image, ImageOps, TiffImagePlugin

from qat.errors import ConfigError

_USUAL_WHITES = (1, 2**8 - 1, 2**10 - 1, 2**12 - 1, 2**14 - 1, 2**16 - 1)
_ALWAYS_8_BITS = (".avif", ".bmp", ".gif", ".jfif", ".jpeg", ".jpg", ".webp")


class Decoder:
    """Grey images of more than 8 bits are scaled from `given`, the stored values of black and white.

    A file does not say how much of its type a camera fills, so by default `paths` are measured. All images of one dtype
    share a range, which keeps their relative brightness.
    """

    def __init__(self, paths: Sequence[Path], given: Sequence[float] | None) -> None:
        extremes: dict[str, tuple[float, float]] = {}
        unknown = [] if given else [path for path in paths if path.suffix.lower() not in _ALWAYS_8_BITS]
        with ThreadPoolExecutor() as pool:
            for dtype, low, high in filter(None, pool.map(_extremes, unknown)):
                lowest, highest = extremes.get(dtype, (0, 0))
                extremes[dtype] = min(low, lowest), max(high, highest)
        self.measured = {dtype: _usual_range(*ends) for dtype, ends in extremes.items()}
        self.default = given or (0, 2**16 - 1)

    def __call__(self, path: Path) -> Image.Image:
        with _opened(path) as image:
            ImageOps.exif_transpose(image, in_place=True)
            if (values := _deep_values(image)) is not None:
                black, white = self.measured.get(values.dtype.name, self.default)
                levels = (values.astype(np.float64) - black) * 256 / (white - black)
                image = Image.fromarray(np.nan_to_num(levels).clip(0, 255).astype(np.uint8))
            if image.has_transparency_data:
                # Transparent pixels hold arbitrary colours, which nobody who labelled the image saw.
                image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
            return image.convert("RGB")


def _extremes(path: Path) -> tuple[str, float, float] | None:
    # An unreadable file is named later, together with the others.
    with suppress(ConfigError), _opened(path) as image:
        if (values := _deep_values(image)) is not None:
            finite = values[np.isfinite(values)]
            return values.dtype.name, finite.min(initial=0).item(), finite.max(initial=0).item()
    return None


def _usual_range(low: float, high: float) -> tuple[float, float]:
    fitting = [white for white in _USUAL_WHITES if white / 4 < high <= white]
    return (0, fitting[0]) if fitting and low == 0 else (low, high if high > low else 1)


def _deep_values(image: Image.Image) -> np.ndarray | None:
    """The pixels of a grey image of more than 8 bits, which Pillow would clip at 255 instead of scaling them."""
    if not image.mode.startswith(("I", "F")):
        return None
    values = np.asarray(image)
    is_unsigned = getattr(image, "tag_v2", {}).get(TiffImagePlugin.SAMPLEFORMAT, (1,)) == (1,)
    return values.view(np.uint32) if values.dtype == np.int32 and is_unsigned else values


@contextmanager
def _opened(path: Path) -> Iterator[Image.Image]:
    try:
        with Image.open(path) as image:
            yield image
    except (OSError, ValueError, SyntaxError, Image.DecompressionBombError) as error:
        raise ConfigError(f"{path} is not a readable image ({error}).") from error
