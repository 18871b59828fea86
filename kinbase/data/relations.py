"""A family's `mid.csv`: the matrix of relations between its members, and their genders."""

import re
from collections import defaultdict
from dataclasses import dataclass
from enum import IntEnum
from pathlib import Path

from kinbase.data.columns import Table, parse_integer, parse_table, require_columns
from kinbase.errors import DatasetError, TableError
from kinbase.io.tables import read_rows


class RelationCode(IntEnum):
    """A cell of FIW's relation matrix: what the row's member is to the column's member."""

    CHILD = 1
    SIBLING = 2
    GRANDCHILD = 3
    PARENT = 4
    SPOUSE = 5
    GRANDPARENT = 6
    GREAT_GRANDCHILD = 7
    GREAT_GRANDPARENT = 8


_INVERSE_CODES: dict[int, RelationCode] = {
    RelationCode.CHILD: RelationCode.PARENT,
    RelationCode.SIBLING: RelationCode.SIBLING,
    RelationCode.GRANDCHILD: RelationCode.GRANDPARENT,
    RelationCode.PARENT: RelationCode.CHILD,
    RelationCode.SPOUSE: RelationCode.SPOUSE,
    RelationCode.GRANDPARENT: RelationCode.GRANDCHILD,
    RelationCode.GREAT_GRANDCHILD: RelationCode.GREAT_GRANDPARENT,
    RelationCode.GREAT_GRANDPARENT: RelationCode.GREAT_GRANDCHILD,
}
_GENDER_BY_WORD = {
    **dict.fromkeys(("m", "male", "man", "boy"), "m"),
    **dict.fromkeys(("f", "female", "w", "woman", "girl"), "f"),
}
# RFIW's relation type, by the code and then by the two members' genders.
_TYPES_BY_CODE = {
    RelationCode.SIBLING: {"mm": "bb", "ff": "ss", "mf": "sibs", "fm": "sibs"},
    RelationCode.PARENT: {"mf": "fd", "mm": "fs", "ff": "md", "fm": "ms"},
    RelationCode.GRANDPARENT: {"mf": "gfgd", "mm": "gfgs", "ff": "gmgd", "fm": "gmgs"},
}


@dataclass(frozen=True)
class Relations:
    """The relations within one family. Members are named like their directories: `MID1`.

    Attributes:
        codes: What the first member is to the second. Each related pair appears in both orders.
        genders: "m" or "f", for the members whose gender the file states.
        members: The members that have a row.
        conflicts: The pairs, in both orders, whose two cells contradict each other.
    """

    codes: dict[tuple[str, str], RelationCode]
    genders: dict[str, str]
    members: set[str]
    conflicts: list[tuple[str, str]]

    def list_typed_pairs(self) -> list[tuple[str, str, str]]:
        """Return (first member, second member, RFIW type) for each pair of blood relatives.

        The elder generation comes first, and a brother comes before his sister.
        """
        typed_pairs = []
        for (first, second), code in sorted(self.codes.items()):
            genders = self.genders.get(first, "") + self.genders.get(second, "")
            is_sibling_order = genders == "mf" or (genders != "fm" and first < second)
            if code == RelationCode.SIBLING and not is_sibling_order:
                continue
            if relation_type := _TYPES_BY_CODE.get(code, {}).get(genders):
                typed_pairs.append((first, second, relation_type))
        return typed_pairs


def is_relations_file(path: str) -> bool:
    """Return whether a POSIX path names a relation matrix: `mid.csv`, or such as `F0001.csv`."""
    return bool(re.fullmatch(r"(mid|f\d+)\.csv", path.rpartition("/")[2], re.IGNORECASE))


def read_relations(family_directory: Path) -> Relations | None:
    """Read a family's relation matrix, or return None if the directory has none.

    A relation stated in one direction holds in both. A pair whose two cells contradict each other
    is left out of `codes` and listed in `conflicts`.
    """
    path = _find_relations_file(family_directory)
    if path is None:
        return None
    table = parse_table(path, read_rows(path), require_columns("mid"), "MID,1,2,…,Name,Gender")
    members = [f"MID{member_id}" for member_id in table.parse_integers("mid").tolist()]
    if len(set(members)) < len(members):
        raise TableError(f"{path} has two rows for one member: remove one.")
    stated_codes = _parse_relation_matrix(table, members)
    gender_by_member = zip(members, _parse_gender_column(table), strict=False)
    return Relations(
        codes={pair: min(codes) for pair, codes in stated_codes.items() if len(codes) == 1},
        genders={
            member: _GENDER_BY_WORD[word]
            for member, word in gender_by_member
            if word in _GENDER_BY_WORD
        },
        members=set(members),
        conflicts=sorted(pair for pair, codes in stated_codes.items() if len(codes) > 1),
    )


def _find_relations_file(family_directory: Path) -> Path | None:
    paths = sorted(path for path in family_directory.glob("*") if is_relations_file(path.name))
    if len({path.read_bytes() for path in paths}) > 1:
        names = " and ".join(path.name for path in paths)
        raise DatasetError(
            f"{family_directory} has {names}, which differ: remove the outdated one."
        )
    return paths[-1] if paths else None


def _parse_relation_matrix(
    table: Table, members: list[str]
) -> dict[tuple[str, str], set[RelationCode]]:
    """Return every code that the matrix states or implies for each ordered pair of members."""
    member_columns = [
        name for name in table.column_names if re.fullmatch(r"(mid)?\d{1,9}(\.0*)?", name)
    ]
    if not member_columns:
        raise TableError(
            f"{table.source} has no relation columns: name them 1, 2, … after the members' IDs."
        )
    stated_codes: dict[tuple[str, str], set[RelationCode]] = defaultdict(set)
    for column in member_columns:
        column_member = f"MID{parse_integer(column.removeprefix('mid'))}"
        codes = table.parse_column(column, lambda cell: parse_integer(cell or "0"), "an integer")
        for row_member, code in zip(members, codes, strict=True):
            if code in _INVERSE_CODES and row_member != column_member:
                stated_codes[row_member, column_member].add(RelationCode(code))
                stated_codes[column_member, row_member].add(_INVERSE_CODES[code])
    return stated_codes


def _parse_gender_column(table: Table) -> list[str]:
    """Return the `gender` column in lower case, or else the first that contains only genders."""
    candidates = ["gender"] if "gender" in table else table.column_names
    for name in candidates:
        if table.column_names.count(name) == 1:
            cells = table.parse_column(name, str.lower)
            if name == "gender" or (any(cells) and set(cells) <= {"", *_GENDER_BY_WORD}):
                return cells
    return []
