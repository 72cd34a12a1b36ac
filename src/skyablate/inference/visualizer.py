"""Drawing detections so that small, dense objects stay visible.

Outlines are thin and lie outside the objects. Each is a bright line inside a black one, so one of the two contrasts
with any ground. Each class has a color and a legend entry, and a box gets a caption only where that covers no other box
or caption.
"""

import colorsys
from collections.abc import Sequence
from functools import cache, lru_cache

import cv2
import numpy as np
from PIL import Image, ImageDraw, ImageFont

from skyablate.records import Detections, Labels, Pixels

Color = tuple[int, int, int]

# Bright enough for black text, and distinct from asphalt and foliage.
_PALETTE = ("ffeb00", "ff78dc", "aaffc3", "00dcff", "ff9600", "ff5050", "b996ff", "ffffff", "46ff28", "5a96ff")
MAX_NAME_LENGTH, MAX_CAPTIONS, MAX_LEGEND_ROWS = 24, 60, 2
# The limit of a caption's width over its box's longer side. With a wider caption, the box is ambiguous.
MAX_CAPTION_WIDTH_RATIO = 2
MIN_OUTLINE_SIDE = 4  # the inner side, in line widths; a smaller outline looks like a dot
BLACK = (0, 0, 0)


class Visualizer:
    """`unsupported_names` are the `class_names` that no installed font can render. Their index is drawn instead."""

    def __init__(self, class_names: Sequence[str]) -> None:
        self.names = [" ".join(name.split())[:MAX_NAME_LENGTH] for name in class_names]

    @property
    def unsupported_names(self) -> list[str]:
        return [name for name in self.names if not is_renderable(name)]

    def draw_detections(self, image: Pixels, detections: Detections, for_video: bool = False) -> None:
        """Draw `detections`, sorted by descending score, on the RGB `image` in place."""
        longer_side = max(image.shape[:2])
        # The chroma subsampling of video needs lines of 2 px.
        line_width = max(min(1 + longer_side // 1600, 3), 2 * for_video)
        text_height = int(np.clip(longer_side / 100, 15, 30))
        boxes, labels = _draw_outlines(image, detections, line_width), detections.labels.tolist()
        occupied = np.vstack([boxes, *self._draw_legend(image, detections, max(text_height, longer_side // 100))])
        for (x1, y1, x2, y2), label, score in zip(boxes[:MAX_CAPTIONS], labels, detections.scores, strict=False):
            caption = render_text(f"{self._get_name(label)} {score:.2f}", get_class_color(label), text_height)
            if caption.shape[1] > MAX_CAPTION_WIDTH_RATIO * max(x2 - x1, y2 - y1):
                continue
            x = max(min(x1, image.shape[1] - caption.shape[1]), 0)
            for y in (y1 - text_height, y2):
                region = np.array([x, y, x + caption.shape[1], y + text_height])
                is_occupied = ((occupied[:, :2] < region[2:]) & (occupied[:, 2:] > region[:2])).all(axis=1).any()
                if not is_occupied and _paste_if_fits(image, caption, x, y):
                    occupied = np.vstack([occupied, region])
                    break

    def _draw_legend(self, image: Pixels, detections: Detections, text_height: int) -> list[list[int]]:
        """Draw the name and count of each detected class, and return the xyxy regions of the entries."""
        x, y, regions = 0, 0, []
        for label, count in zip(*np.unique(detections.labels, return_counts=True), strict=True):
            entry = render_text(f"{self._get_name(label)}: {count}", get_class_color(label), text_height)
            if x + entry.shape[1] > image.shape[1]:
                x, y = 0, y + text_height
            if y < MAX_LEGEND_ROWS * text_height and _paste_if_fits(image, entry, x, y):
                regions.append([x, y, x + entry.shape[1], y + text_height])
                x += entry.shape[1]
        return regions

    def _get_name(self, label: int) -> str:
        return self.names[label] if is_renderable(self.names[label]) else f"class {label}"


def _draw_outlines(image: Pixels, detections: Detections, line_width: int) -> Labels:
    """Draw the outline of each box on `image`, and return the xyxy extents (N, 4) of the outlines."""
    border_width, size = (line_width + 1) // 2, image.shape[1::-1]
    low, high = np.floor(detections.boxes[:, :2]), np.ceil(detections.boxes[:, 2:])
    margin = line_width + border_width + np.ceil(np.maximum(MIN_OUTLINE_SIDE * line_width - (high - low), 0) / 2)
    # At the edge of the image, the outline moves inward.
    extents = np.column_stack([np.maximum(low - margin, 0), np.minimum(high + margin, size)]).astype(int)
    colors = [get_class_color(label) for label in detections.labels.tolist()]
    # Every black line precedes the colored lines, which it would otherwise hide in a crowd.
    for inset in range(border_width + line_width):
        for (x1, y1, x2, y2), color in zip(extents[::-1].tolist(), colors[::-1], strict=True):
            corners = (x1 + inset, y1 + inset), (x2 - 1 - inset, y2 - 1 - inset)
            cv2.rectangle(image, *corners, BLACK if inset < border_width else color)
    return extents


@cache
def get_class_color(label: int) -> Color:
    if label < len(_PALETTE):
        red, green, blue = bytes.fromhex(_PALETTE[label])
    else:
        # Steps of the golden ratio keep consecutive labels far apart in hue.
        rgb = colorsys.hsv_to_rgb(label * 0.618 % 1, 0.45 + label % 3 / 8, 1)
        red, green, blue = (round(255 * channel) for channel in rgb)
    return red, green, blue


def is_renderable(text: str) -> bool:
    return text.isascii() or _find_font_file(_get_non_ascii(text)) is not None


@lru_cache(maxsize=4096)
def render_text(text: str, background: Color, height: int) -> Pixels:
    """Render black `text` in a frame on `background` as (height, width, 3), in a font that has its characters."""
    font = _load_font(_get_non_ascii(text), round(0.75 * height))
    margin = height // 5
    image = Image.new("RGB", (round(font.getlength(text)) + 2 * margin, height), background)
    draw = ImageDraw.Draw(image)
    draw.text((margin, round(0.76 * height)), text, BLACK, font, anchor="ls")
    draw.rectangle((0, 0, image.width - 1, height - 1), outline=BLACK)
    return np.asarray(image)


def _paste_if_fits(image: Pixels, patch: Pixels, x: int, y: int) -> bool:
    region = image[max(y, 0) : max(y + patch.shape[0], 0), x : x + patch.shape[1]]
    if fits := region.shape == patch.shape:
        region[:] = patch
    return fits


def _get_non_ascii(text: str) -> str:
    return "".join(character for character in text if not character.isascii())


@cache
def _load_font(characters: str, size: int) -> ImageFont.FreeTypeFont | ImageFont.ImageFont:
    file = _find_font_file(characters) if characters else None
    return ImageFont.truetype(file, size) if file else ImageFont.load_default(size)


@cache
def _find_font_file(characters: str) -> str | None:
    """Return an installed font that has `characters` and ASCII, preferring a regular sans-serif."""
    from matplotlib import font_manager, ft2font

    def rank_font(file: str) -> tuple[bool, bool, str]:
        return "sans" not in file.lower(), any(style in file.lower() for style in ("bold", "italic", "oblique")), file

    for file in [font_manager.findfont("DejaVu Sans"), *sorted(font_manager.findSystemFonts(), key=rank_font)]:
        try:
            font = ft2font.FT2Font(file)
        except (OSError, RuntimeError):
            continue
        if font.scalable and all(font.get_char_index(ord(character)) for character in f"{characters}0a"):
            return str(file)
    return None
