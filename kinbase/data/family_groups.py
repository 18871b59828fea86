"""A user's `fid,group` table, which assigns families to groups for per-group metrics."""

from kinbase.data.columns import parse_table, require_columns
from kinbase.data.table_sources import ListLike, read_source_rows, to_table_source
from kinbase.errors import TableError


def read_family_groups(source: ListLike) -> dict[str, str]:
    """Return the group of each family, keyed by the upper-case family ID.

    A family whose `group` cell is empty is omitted. Group names that differ only in case are one
    group, spelled as at its first occurrence.
    """
    table_source = to_table_source(source)
    rows = read_source_rows(table_source)
    table = parse_table(table_source, rows, require_columns("fid", "group"), "fid,group")
    families = table.parse_column("fid", str.upper)
    groups = table.parse_categories("group")
    group_by_family: dict[str, str] = {}
    for row, family, group in zip(table.rows, families, groups, strict=True):
        if group and group_by_family.setdefault(family, group) != group:
            raise TableError(
                f"{table_source}, line {row.line}: {family} is in two groups; keep one."
            )
    return group_by_family
