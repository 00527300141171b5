"""Pascal VOC labels: an XML file for each image."""

from pathlib import Path
from xml.etree import ElementTree

from fedbn.readers.annotations.boxes import Annotation, Box, InvalidLabelError, read_annotation_bytes

_CORNER_TAGS = ("xmin", "ymin", "xmax", "ymax")


def read_voc_file(file: Path) -> Annotation:
    """Return the boxes in `file`. An object that is marked as difficult is ignored, as in the VOC evaluation."""
    try:
        root = ElementTree.fromstring(read_annotation_bytes(file).lstrip(b" \t\r\n"))
    except (ElementTree.ParseError, LookupError, ValueError) as error:  # the last two are for the declared encoding
        raise InvalidLabelError(f"{file} is not valid XML ({error})") from error
    if root.tag != "annotation":
        raise InvalidLabelError(f"{file} has the root element {root.tag!r:.60}, not 'annotation'")
    boxes = []
    for number, element in enumerate(root.iterfind("object"), 1):
        location = f"{file}, object {number}"
        if not (name := element.findtext("name", "").strip()):
            raise InvalidLabelError(f"{location} has no name")
        corners = tuple(_parse_number(element, f"bndbox/{tag}", location) for tag in _CORNER_TAGS)
        boxes.append(Box(location, name, corners, element.findtext("difficult", "").strip().lower() in ("1", "true")))
    width, height = (_parse_number(root, f"size/{tag}", str(file), default="0") for tag in ("width", "height"))
    return Annotation(boxes, stated_size=(width, height))


def _parse_number(element: ElementTree.Element, path: str, location: str, default: str = "") -> float:
    text = element.findtext(path, "").strip() or default
    try:
        return float(text.replace(",", "."))
    except ValueError:
        raise InvalidLabelError(f"{location} has {text!r:.40} in {path}, not a number") from None
