"""Parse Pascal VOC annotation files. Results are cached on disk: XML is slow to parse, and every command needs it."""

import math
import re
import sys
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any
from xml.etree import ElementTree
from xml.parsers import expat

import defusedxml.ElementTree
import numpy as np
from numpy.typing import NDArray

from skyablate.data.file_cache import cache_by_file_stamp, parse_with_disk_cache
from skyablate.data.readers import geometry
from skyablate.data.readers.text import quote_value, read_bytes
from skyablate.errors import SkyablateError
from skyablate.records import Boxes
from skyablate.utils.files import get_file_stamp

_FALSE_VALUES = ("", "0", "0.0", "false", "unspecified")
_TRUE_VALUES = ("1", "1.0", "true")
_SHAPE_TAGS = ("bndbox", "robndbox", "polygon")  # an object's first shape in this order is used
_CORNER_TAG = re.compile(r"[xy](\d*|_\w+)")  # DroneVehicle's x1, LabelMe's x, or DIOR-R's x_left_top


@dataclass(frozen=True)
class VocAnnotation:
    filename: str = ""
    size: tuple[int, int] | None = None
    class_names: Sequence[str] = ()  # (n,)
    boxes: Boxes = field(default_factory=lambda: np.empty((0, 4)))  # (n, 4), xyxy
    is_difficult: NDArray[np.bool_] = field(default_factory=lambda: np.empty(0, bool))  # (n,)


def read_annotations(root: Path, files: Sequence[str]) -> dict[str, VocAnnotation]:
    """Return the annotations by file, skipping other XML. Changing a file or its parser invalidates its entry."""
    paths = {file: root / file for file in files}
    version = [*get_file_stamp(Path(__file__)), *get_file_stamp(Path(geometry.__file__))]
    fields_by_file = parse_with_disk_cache("voc-labels", root, paths, _read_fields, version)
    return {file: _decode_fields(*fields) for file, fields in fields_by_file.items() if fields}


def _decode_fields(filename: str, size: Any, names: Sequence[str], boxes_hex: str, flags_hex: str) -> VocAnnotation:
    boxes = np.frombuffer(bytearray.fromhex(boxes_hex), "<f8").reshape(-1, 4)
    is_difficult = np.frombuffer(bytearray.fromhex(flags_hex), bool)
    return VocAnnotation(filename, size and tuple(size), names, boxes, is_difficult)


@cache_by_file_stamp
def _read_fields(path: Path) -> tuple[Any, ...]:
    """Return the arguments of `_decode_fields`, or () for other XML, such as a GIS tool's sidecar file.

    Arrays are hex strings, which load from JSON several times faster than lists of numbers.
    """
    content = read_bytes(path)
    root = _parse_xml(path, content)
    if root.tag != "annotation":
        if root.find(".//{*}bndbox") is not None or root.find(".//{*}robndbox") is not None:
            raise SkyablateError(f"{path} has boxes, but its root tag is {quote_value(root.tag)}, not <annotation>.")
        return ()
    objects = []
    # Direct children only: an object's <part>, such as a hand, also has a name and a box.
    for index, element in enumerate(root.findall("object")):
        try:
            objects.append(_parse_object(element))
        except ValueError as error:
            raise SkyablateError(f"{path}, line {_find_object_line(content, index)}: this object {error}.") from None
    if not objects and any(root.find(f".//{tag}") is not None for tag in (*_SHAPE_TAGS, "points")):
        raise SkyablateError(f"{path} has boxes, but no <object> directly inside <annotation>.")
    names, boxes, flags = zip(*objects, strict=True) if objects else ((), (), ())
    # Roboflow's VOC export, unlike its other formats, has 1-based coordinates.
    offset = root.findtext("source/database", "").startswith("roboflow.")
    boxes_hex = (np.array(boxes, "<f8") - offset).tobytes().hex()
    return root.findtext("filename", "").strip(), _parse_size(root), names, boxes_hex, bytes(flags).hex()


def _parse_xml(path: Path, content: bytes) -> ElementTree.Element:
    # Only a <!DOCTYPE> can declare entities, and the parser that rejects them is several times slower.
    parse = defusedxml.ElementTree.fromstring if b"!" in content else ElementTree.fromstring
    try:
        return parse(content)
    except defusedxml.DefusedXmlException:
        raise SkyablateError(f"{path} declares XML entities, which can exhaust memory. Remove its DOCTYPE.") from None
    except ElementTree.ParseError as error:
        reason = expat.ErrorString(error.code)
        raise SkyablateError(f"{path}, line {error.position[0]}: this is not valid XML in UTF-8 ({reason}).") from None
    except (ValueError, LookupError):
        raise SkyablateError(f"{path}, line 1: the declared encoding is not supported. Save it as UTF-8.") from None


def _parse_object(element: ElementTree.Element) -> tuple[str, list[float], bool]:
    name = element.findtext("name", "").strip()
    shape = next((shape for shape in map(element.find, _SHAPE_TAGS) if shape is not None), None)
    if not name or shape is None:
        raise ValueError("has no <bndbox>, <robndbox> or <polygon>" if name else "has no <name>")
    box = _parse_shape(shape)
    # CVAT writes a rotated box as the unrotated one, with the angle in degrees as an attribute.
    if element.find("attributes") is not None and shape.tag == "bndbox":
        for attribute in element.iterfind("attributes/attribute[name='rotation']"):
            with suppress(ValueError):  # an attribute of the user's own
                if (degrees := _parse_number(attribute, "value")) % 180:
                    center, size = ((box[0] + box[2]) / 2, (box[1] + box[3]) / 2), (box[2] - box[0], box[3] - box[1])
                    box = geometry.enclose_rotated_box(*center, *size, math.radians(degrees))
    flag = element.findtext("difficult", "").strip().lower()
    if flag not in _FALSE_VALUES and flag not in _TRUE_VALUES:
        raise ValueError(f"has {quote_value(flag)} for <difficult>, which must be 0 or 1")
    return sys.intern(name), box, flag in _TRUE_VALUES


def _parse_shape(shape: ElementTree.Element) -> list[float]:
    """Return the xyxy box of a rectangle, or the box around a rotated rectangle or a list of corners."""
    if shape.find("cx") is not None:  # roLabelImg
        x, y, width, height, angle = (_parse_number(shape, tag) for tag in ("cx", "cy", "w", "h", "angle"))
        if abs(angle) > 2 * math.pi + 1e-3:
            raise ValueError(f"has {angle:g} for <angle>, which must be in radians")
        return geometry.enclose_rotated_box(x, y, width, height, angle)
    if shape.find("xmin") is None:
        corners = [child for child in shape.iter() if _CORNER_TAG.fullmatch(child.tag)]
        xs, ys = (
            [_parse_text(child.text or "", child.tag) for child in corners if child.tag[0] == axis] for axis in "xy"
        )
        if len(xs) == len(ys) >= 3:
            return geometry.enclose_points(xs, ys)
        if shape.tag != "bndbox":
            raise ValueError(
                f"has a <{shape.tag}> with {len(xs)} x and {len(ys)} y values, but needs 3 or more corners"
            )
    return [_parse_number(shape, tag) for tag in ("xmin", "ymin", "xmax", "ymax")]


def _parse_number(parent: ElementTree.Element, tag: str) -> float:
    return _parse_text(parent.findtext(tag, ""), tag)


def _parse_text(text: str, tag: str) -> float:
    try:
        number = float(text)
    except ValueError:
        number = math.nan
    if not math.isfinite(number):
        raise ValueError(f"has {quote_value(text)} for <{tag}>, which must be a number" if text else f"has no <{tag}>")
    return number


def _parse_size(root: ElementTree.Element) -> tuple[int, int] | None:
    """Return the optional (width, height), which is only validated. labelImg writes 0 if it cannot read the size."""
    if (size := root.find("size")) is not None:
        with suppress(ValueError):
            width, height = round(_parse_number(size, "width")), round(_parse_number(size, "height"))
            return (width, height) if width and height else None
    return None


def _find_object_line(content: bytes, object_index: int) -> int:
    """Parse `content` again to find an <object>'s line number, which ElementTree does not record."""
    parser, line_numbers, open_tags = expat.ParserCreate(), [], []

    def handle_start_tag(tag: str, _: object) -> None:
        open_tags.append(tag)
        if open_tags[1:] == ["object"]:
            line_numbers.append(parser.CurrentLineNumber)

    parser.StartElementHandler, parser.EndElementHandler = handle_start_tag, lambda _: open_tags.pop()
    parser.Parse(content, True)
    return line_numbers[object_index]
