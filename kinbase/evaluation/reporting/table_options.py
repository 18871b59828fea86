"""What a paper's table shows, and the only LaTeX that it takes unescaped."""

import re
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field

from kinbase.errors import ArgumentError, format_truncated_list

_LATEX_KEY_PATTERN = re.compile(r"[^\\{}%#~$^&\s]+")


@dataclass(frozen=True)
class TableOptions:
    """The fields are the parameters of `kinbase.evaluate`, some without the prefix `table_`.

    Attributes:
        metric: The metric of the groups' columns, of "average" and of the paired difference. By
            default, accuracy or mAP.
        columns: Names of groups or of metrics, "average" and "difference".
        cite: The citation keys of methods, by name.
        latex: The LaTeX that replaces the names of methods.
        label: The key for `\\ref`, which makes the table a float with a caption.
        caption: The caption as plain text, which also does.
    """

    metric: str | None = None
    columns: Sequence[str] = ()
    cite: Mapping[str, str] = field(default_factory=dict)
    latex: Mapping[str, str] = field(default_factory=dict)
    label: str | None = None
    caption: str | None = None

    def __post_init__(self) -> None:
        for key in (*self.cite.values(), *filter(None, [self.label])):
            if not _LATEX_KEY_PATTERN.fullmatch(key):
                raise ArgumentError(
                    f"{key!r} is not a LaTeX key: give just the key, or several with commas."
                )

    def check_method_names(self, names: Collection[str]) -> None:
        """Raise `ArgumentError` if `cite` or `latex` has a method that is not in `names`."""
        for name in (*self.cite, *self.latex):
            check_method_name(name, names)


def check_method_name(name: str, names: Collection[str]) -> None:
    """Raise `ArgumentError` unless `name` is one of `names`."""
    if name not in names:
        choices = format_truncated_list([*dict.fromkeys(names)], 10)
        raise ArgumentError(f"No method is named {name!r}: the names are {choices}.")
