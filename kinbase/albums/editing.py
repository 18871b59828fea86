"""The edits of `review`. Each is checked against the latest state, and can be undone."""

import unicodedata
from collections.abc import Collection, Iterable, Sequence
from dataclasses import replace
from typing import NamedTuple

from kinbase.albums.state import AlbumState, normalize_person_name
from kinbase.albums.store import PersonChange, Rejection
from kinbase.errors import ArgumentError, EditConflictError

MAX_NAME_LENGTH = 200


class PersonName(NamedTuple):
    """A `text` that the user typed or chose, and whether the page listed a person of that name."""

    text: str
    is_listed: bool


class Edit(NamedTuple):
    """An action that is not stored yet. The fields are those of `Action`."""

    description: str
    changes: Sequence[PersonChange]
    rejections: Sequence[Rejection] = ()


class AlbumEditor:
    """Builds the edits of one state. It changes nothing itself.

    A page may show an earlier state. So each method is told what the page showed, and raises
    `EditConflictError` rather than overwrite a change that the user has not seen.

    Attributes:
        face_ids_by_person: Each person's faces, stale ones included; "" has the unassigned ones.
    """

    def __init__(self, state: AlbumState) -> None:
        self._faces = state.faces
        self._spellings: dict[str, str] = {}
        self.face_ids_by_person: dict[str, list[int]] = {}
        for face_id, face in sorted(state.faces.items()):
            name = self._spellings.setdefault(face.person.casefold(), face.person)
            self.face_ids_by_person.setdefault(name, []).append(face_id)

    def rename_person(self, person: str, new_name: PersonName) -> Edit:
        """Rename `person`. If another person has that name, the two are merged."""
        face_ids = self._get_face_ids(person)
        name = self._resolve_name(new_name)
        if name == person:  # at most the letter case changes
            name = normalize_person_name(new_name.text)
        is_merge = name != person and name in self.face_ids_by_person
        description = f"Merged {person} into {name}" if is_merge else f"Renamed {person} to {name}"
        return Edit(description, self._list_changes(face_ids, name))

    def move_faces(self, face_ids: Collection[int], source: str, target: PersonName | None) -> Edit:
        """Move faces from the person `source` to `target`, or with None to no person.

        The faces are not suggested again, and neither is a merge with the rest of `source`.
        """
        source_ids = self.face_ids_by_person.get(source, [])
        moved_ids = set(face_ids)
        if not moved_ids:
            raise ArgumentError("No face is selected.")
        if not moved_ids.issubset(source_ids):
            raise EditConflictError("These faces were changed elsewhere: check them first.")
        name = self._resolve_name(target) if target else ""
        rejections = [(face_id, face_id) for face_id in sorted(moved_ids)]
        remaining_ids = [face_id for face_id in source_ids if face_id not in moved_ids]
        if source and remaining_ids and name not in ("", source):
            rejections.append((min(moved_ids), remaining_ids[0]))
        faces_text = format_count(len(moved_ids), "face")
        source_text = source or "unassigned"
        description = (
            f"Moved {faces_text} from {source_text} to {name}"
            if name
            else f"Excluded {faces_text} from {source_text}"
        )
        return Edit(description, self._list_changes(sorted(moved_ids), name), rejections)

    def select_current_changes(self, changes: Iterable[PersonChange]) -> list[PersonChange]:
        """Return those of `changes` whose face still has the person `before`."""
        return [
            change
            for change in changes
            if change.face_id in self._faces and self._faces[change.face_id].person == change.before
        ]

    def _get_face_ids(self, person: str) -> list[int]:
        if not person or person not in self.face_ids_by_person:
            raise EditConflictError(f"{person} was renamed or merged elsewhere: choose again.")
        return self.face_ids_by_person[person]

    def _resolve_name(self, name: PersonName) -> str:
        """Return the spelling of the person who has that name, or the name of a new person."""
        text = normalize_person_name(name.text)
        if not 0 < len(text) <= MAX_NAME_LENGTH:
            raise ArgumentError(f"A name has 1 to {MAX_NAME_LENGTH} characters; got {len(text):,}.")
        if any(unicodedata.category(character) in ("Cc", "Cs") for character in text):
            raise ArgumentError(f"The name {text!a} contains a control character: remove it.")
        spelling = self._spellings.get(text.casefold(), text)
        if name.is_listed:
            self._get_face_ids(spelling)
        return spelling

    def _list_changes(self, face_ids: Iterable[int], name: str) -> list[PersonChange]:
        changes = (PersonChange(face_id, self._faces[face_id].person, name) for face_id in face_ids)
        return [change for change in changes if change.before != change.after]


def apply_changes(state: AlbumState, changes: Iterable[PersonChange]) -> AlbumState:
    """Return `state` with each changed face in its new person."""
    changed_faces = {
        change.face_id: replace(state.faces[change.face_id], person=change.after)
        for change in changes
    }
    return replace(state, faces={**state.faces, **changed_faces})


def format_count(count: int, noun: str) -> str:
    """Return "1 face" or "2 faces", for a `noun` with a regular plural."""
    return f"{count:,} {noun}{'' if count == 1 else 's'}"
