"""Read and edit the Metadata Working Group's (MWG) face regions in one XMP packet.

Every other node of the packet is serialized as it was parsed.
"""

import copy
import math
from collections.abc import Sequence
from typing import NamedTuple

from lxml import etree
from lxml.etree import _Element as Element

from kinbase.errors import DatasetError
from kinbase.io.decoding import ImageSize

_NAMESPACES = {
    "rdf": "http://www.w3.org/1999/02/22-rdf-syntax-ns#",
    "mwg-rs": "http://www.metadataworkinggroup.com/schemas/regions/",
    "stArea": "http://ns.adobe.com/xmp/sType/Area#",
    "stDim": "http://ns.adobe.com/xap/1.0/sType/Dimensions#",
    "photoshop": "http://ns.adobe.com/photoshop/1.0/",
    "MPRI": "http://ns.microsoft.com/photo/1.2/t/RegionInfo#",
    "MPReg": "http://ns.microsoft.com/photo/1.2/t/Region#",
}
_EMPTY_PACKET = f"""<?xpacket begin="\ufeff" id="W5M0MpCehiHzreSzNTczkc9d"?>
<x:xmpmeta xmlns:x="adobe:ns:meta/">
 <rdf:RDF xmlns:rdf="{_NAMESPACES["rdf"]}"/>
</x:xmpmeta>
<?xpacket end="w"?>""".encode()


class Area(NamedTuple):
    """A rectangle's center and size, as fractions of the image's width and height."""

    x: float
    y: float
    w: float
    h: float


class FaceRegion(NamedTuple):
    """A face's `name`, which may be empty, its `area`, and the list `item` that holds both."""

    name: str
    area: Area
    item: Element


class XmpDocument:
    """An XMP packet. Without `content`, it is empty.

    Raises:
        DatasetError: `content` is not XMP. The message is a clause without the file's name.
    """

    def __init__(self, content: bytes = _EMPTY_PACKET) -> None:
        parser = etree.XMLParser(resolve_entities=False, load_dtd=False, no_network=True)
        try:
            self._tree = etree.fromstring(content, parser).getroottree()
        except etree.XMLSyntaxError as error:
            raise DatasetError(f"malformed XML in line {error.lineno}") from None
        if self._tree.docinfo.doctype:
            raise DatasetError("a DOCTYPE, which XMP does not allow")
        rdf_root = next(self._tree.iter(_qualify("rdf:RDF")), None)
        if rdf_root is None:
            raise DatasetError("no rdf:RDF element")
        self._rdf_root = rdf_root

    def to_bytes(self) -> bytes:
        """Serialize the packet as UTF-8."""
        return etree.tostring(self._tree, encoding="utf-8") + b"\n"

    def has_regions(self) -> bool:
        """Return whether the packet has a region list, of faces or of anything else."""
        return self._find_regions() is not None

    def get_described_suffix(self) -> str:
        """Return the lowercase suffix of the file that Lightroom wrote this sidecar for, or ""."""
        descriptions = self._rdf_root.findall("*")
        extensions = [_get_text(node, "photoshop:SidecarForExtension") for node in descriptions]
        return next((f".{extension.lower()}" for extension in extensions if extension), "")

    def get_applied_size(self) -> tuple[float, float] | None:
        """Return the size of the image that the regions were drawn on, if the packet states it."""
        dimensions = _find_struct(self._find_regions(), "mwg-rs:AppliedToDimensions")
        width = _get_number(dimensions, "stDim:w")
        height = _get_number(dimensions, "stDim:h")
        return (width, height) if width > 0 and height > 0 else None

    def get_face_regions(self) -> list[FaceRegion]:
        """Return the regions that are faces or have no type. A malformed area has the size 0."""
        applied_size = self.get_applied_size()
        regions = []
        for item in _find_items(self._find_regions(), "mwg-rs:RegionList"):
            fields = _get_fields(item)
            if _get_text(fields, "mwg-rs:Type").lower() not in ("face", ""):
                continue
            area = _find_struct(fields, "mwg-rs:Area")
            values = [_get_number(area, f"stArea:{field}") for field in Area._fields]
            if applied_size and _get_text(area, "stArea:unit") == "pixel":
                values = [value / applied_size[index % 2] for index, value in enumerate(values)]
            regions.append(FaceRegion(_get_text(fields, "mwg-rs:Name"), Area(*values), item))
        return regions

    def replace_regions(self, other: "XmpDocument") -> None:
        """Replace the regions by a copy of those in `other`, which may have none."""
        for element in self._rdf_root.findall("*/mwg-rs:Regions", _NAMESPACES):
            _remove_element(element)
        for element in other._rdf_root.findall("*/mwg-rs:Regions", _NAMESPACES):
            self._add_description().append(copy.deepcopy(element))

    def add_face_region(self, name: str, area: Area, image_size: ImageSize) -> None:
        """Add a region to the image of `image_size`."""
        regions = self._find_regions()
        if regions is None:
            regions = _add_struct(self._add_description(), "mwg-rs:Regions")
        elif regions.tag != _qualify("rdf:Description"):
            regions.set(_qualify("rdf:parseType"), "Resource")
        if _find_struct(regions, "mwg-rs:AppliedToDimensions") is None:
            dimensions = _add_struct(regions, "mwg-rs:AppliedToDimensions", "stDim")
            for field, value in zip(("w", "h", "unit"), (*image_size, "pixel"), strict=True):
                _set_text(dimensions, f"stDim:{field}", str(value))
        array = _find_or_add(_find_or_add(regions, "mwg-rs:RegionList"), "rdf:Bag", "*")

        item = _add_struct(array, "rdf:li")
        _set_text(item, "mwg-rs:Name", name)
        _set_text(item, "mwg-rs:Type", "Face")
        area_fields = _add_struct(item, "mwg-rs:Area", "stArea")
        for field, fraction in area._asdict().items():
            _set_text(area_fields, f"stArea:{field}", f"{fraction:.6f}")
        _set_text(area_fields, "stArea:unit", "normalized")
        _move_before_unnamed_items(item)

    def rename_face_regions(self, renames: Sequence[tuple[FaceRegion, str]]) -> None:
        """Give each region its new name, or delete it if that is empty.

        The region's copy in Microsoft's schema changes too, because digiKam writes and reads both.
        """
        duplicates = [self._find_microsoft_item(region) for region, _ in renames]
        for (region, name), duplicate in zip(renames, duplicates, strict=True):
            for item, field in (region.item, "mwg-rs:Name"), (duplicate, "MPReg:PersonDisplayName"):
                if item is not None and name:
                    _set_text(_get_fields(item), field, name)
                elif item is not None:
                    _remove_element(item)
            if name:
                _move_before_unnamed_items(region.item)

    def _find_regions(self) -> Element | None:
        return _find_struct(self._rdf_root, "*/mwg-rs:Regions")

    def _find_microsoft_item(self, region: FaceRegion) -> Element | None:
        """Return the item with the name of `region`. Namesakes are in the same order in both."""
        namesakes = [other.item for other in self.get_face_regions() if other.name == region.name]
        items = [
            item
            for item in _find_items(self._rdf_root, ".//MPRI:Regions")
            if region.name
            and _get_text(_get_fields(item), "MPReg:PersonDisplayName") == region.name
        ]
        return items[namesakes.index(region.item)] if len(items) == len(namesakes) else None

    def _add_description(self) -> Element:
        # All descriptions of a packet must be about one resource.
        about = _qualify("rdf:about")
        resource = next((node.get(about, "") for node in self._rdf_root.iterfind("*")), "")
        description = _add_element(self._rdf_root, "rdf:Description", "mwg-rs")
        description.set(about, resource)
        return description


def _qualify(name: str) -> str:
    prefix, _, local_name = name.partition(":")
    return f"{{{_NAMESPACES[prefix]}}}{local_name}"


def _get_fields(struct: Element) -> Element:
    """Return the node that has the fields of `struct`, which RDF lets a writer nest or not."""
    description = struct.find("rdf:Description", _NAMESPACES)
    return struct if description is None else description


def _find_struct(parent: Element | None, path: str) -> Element | None:
    struct = None if parent is None else parent.find(path, _NAMESPACES)
    return None if struct is None else _get_fields(struct)


def _find_items(parent: Element | None, array_path: str) -> list[Element]:
    return [] if parent is None else parent.findall(f"{array_path}/*/rdf:li", _NAMESPACES)


def _get_text(fields: Element | None, name: str) -> str:
    """Return a simple field, which may be an attribute or an element, or ""."""
    if fields is None:
        return ""
    child = fields.find(name, _NAMESPACES)
    text = fields.get(_qualify(name), "") if child is None else child.xpath("string()")
    return str(text).strip()


def _get_number(fields: Element | None, name: str) -> float:
    """Return a numeric field, or 0 if it is missing or not a finite number."""
    try:
        number = float(_get_text(fields, name))
    except ValueError:
        return 0
    return number if math.isfinite(number) else 0


def _set_text(fields: Element, name: str, text: str) -> None:
    # A struct without child elements has all its fields as attributes.
    has_only_attributes = not len(fields) and _qualify("rdf:parseType") not in fields.attrib
    if has_only_attributes or _qualify(name) in fields.attrib:
        fields.set(_qualify(name), text)
        return
    child = _find_or_add(fields, name)
    del child[:]
    child.text = text


def _find_or_add(parent: Element, name: str, path: str | None = None) -> Element:
    child = parent.find(path or name, _NAMESPACES)
    return _add_element(parent, name) if child is None else child


def _add_struct(parent: Element, name: str, *field_prefixes: str) -> Element:
    struct = _add_element(parent, name, *field_prefixes)
    struct.set(_qualify("rdf:parseType"), "Resource")
    return struct


def _add_element(parent: Element, name: str, *other_prefixes: str) -> Element:
    """Append an element on its own line, and declare the prefixes that are not yet in scope."""
    indentation = "\n" + " " * len([*parent.iterancestors()])
    if len(parent):
        parent[-1].tail = indentation + " "
    else:
        parent.text = indentation + " "
    prefixes = [name.partition(":")[0], *other_prefixes]
    namespaces = {prefix: _NAMESPACES[prefix] for prefix in prefixes}
    element = etree.SubElement(parent, _qualify(name), nsmap=namespaces)
    element.tail = indentation
    return element


def _remove_element(element: Element) -> None:
    if (parent := element.getparent()) is not None:
        parent.remove(element)


def _move_before_unnamed_items(item: Element) -> None:
    """digiKam stops reading a region list at its first region without a name."""
    for sibling in [*item.itersiblings(_qualify("rdf:li"), preceding=True)]:
        if not _get_text(_get_fields(sibling), "mwg-rs:Name"):
            sibling.addprevious(item)
