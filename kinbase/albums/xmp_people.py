"""Apply the names that were read from XMP to the people of an album."""

from collections import defaultdict
from collections.abc import Collection, Mapping

from kinbase.albums.assignment import Names, PersonAssigner
from kinbase.albums.state import StoredFace, XmpRecords
from kinbase.albums.xmp_matching import is_placeholder


def find_user_named_ids(
    faces: Mapping[int, StoredFace], assigned_ids: Collection[int], records: XmpRecords
) -> set[int]:
    """Add to `assigned_ids` the people whom no edit and no XMP named, as after a migration."""
    explained_names = {faces[face_id].person for face_id in assigned_ids if face_id in faces}
    explained_names |= {record.name for by_kind in records.values() for record in by_kind.values()}
    return {*assigned_ids} | {
        face_id
        for face_id, face in faces.items()
        if face.person not in explained_names and not is_placeholder(face.person)
    }


def apply_xmp_names(
    names: Names,
    xmp_names: Mapping[int, str],
    assigner: PersonAssigner,
    user_named_ids: Collection[int],
    records: XmpRecords,
) -> Names:
    """Return `names` with `xmp_names`, which extend to the faces that clustering put beside them.

    So naming one face in a photo manager names its whole person, and does not split it.

    Args:
        names: Each face's stored person, or None if it is new.
        xmp_names: The names that changed in XMP, by face ID.
        assigner: Finds the person whom a new face would have joined.
        user_named_ids: The faces whose person the user chose in kinbase.
        records: What XMP said before this run.
    """
    old_names = names
    has_placeholders = any(name and is_placeholder(name) for name in names.values())
    if has_placeholders and any(names[face_id] is None for face_id in xmp_names):
        old_names = {**assigner.assign_people(names)}

    def has_xmp_name(face_id: int) -> bool:
        return any(record.name == names[face_id] for record in records.get(face_id, {}).values())

    new_names_by_person = defaultdict(set)
    for face_id, name in xmp_names.items():
        person = old_names[face_id]
        if name and person and (is_placeholder(person) or has_xmp_name(face_id)):
            new_names_by_person[person].add(name)
    # A person keeps a name that another face still has from the user or from XMP.
    for face_id in names.keys() - xmp_names.keys():
        person = names[face_id] or ""
        if not is_placeholder(person) and (face_id in user_named_ids or has_xmp_name(face_id)):
            new_names_by_person.pop(person, None)

    updated_names = {**names}
    for face_id, person in names.items():
        new_names = new_names_by_person.get(person or "", set())
        if len(new_names) == 1:
            [updated_names[face_id]] = new_names
        elif new_names and face_id not in user_named_ids:
            updated_names[face_id] = None
    return {**updated_names, **xmp_names}
