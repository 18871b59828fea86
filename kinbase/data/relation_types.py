"""RFIW's abbreviations for kinship relations. The elder comes first: `fd` is father-daughter."""

import re
import unicodedata

from kinbase.errors import ArgumentError, format_option

SIBLING_TYPES = ("bb", "ss", "sibs")
PARENT_TYPES = ("fd", "fs", "md", "ms")
GRANDPARENT_TYPES = ("gfgd", "gfgs", "gmgd", "gmgs")
RELATION_TYPES = (*SIBLING_TYPES, *PARENT_TYPES, *GRANDPARENT_TYPES)
TRIPLET_TYPES = ("fmd", "fms")  # father, mother, and a daughter or a son

# The keys are tried in order, so a word precedes its own prefixes.
_WORD_ABBREVIATIONS = {
    "father": "f",
    "mother": "m",
    "daughter": "d",
    "dau": "d",
    "son": "s",
    "brothers": "bb",
    "sisters": "ss",
    "siblings": "sibs",
    "sibling": "sibs",
    "brother": "b",
    "sister": "s",
    "grand": "g",
}
# A triplet list may state only the child's gender.
_TEXT_ALIASES = {"sib": "sibs", "f": "fmd", "female": "fmd", "m": "fms", "male": "fms"}
_ABBREVIATION_ALIASES = {"bs": "sibs", "sb": "sibs"}


def normalize_relation_type(text: str) -> str:
    """Return RFIW's abbreviation for any spelling of a type, such as `F-D` or `father_daughter`.

    Text that names no RFIW type is returned in lower case.
    """
    text = unicodedata.normalize("NFKC", text).lower()
    letters = re.sub(r"[\W_]", "", text)
    if letters in _TEXT_ALIASES:
        return _TEXT_ALIASES[letters]
    word_pattern = "|".join(_WORD_ABBREVIATIONS)
    abbreviation = re.sub(word_pattern, lambda match: _WORD_ABBREVIATIONS[match[0]], letters)
    abbreviation = _ABBREVIATION_ALIASES.get(abbreviation, abbreviation)
    return abbreviation if abbreviation in (*RELATION_TYPES, *TRIPLET_TYPES) else text


def parse_requested_relation(relation: str | None) -> str:
    """Return the type that the user's `relation` option names, or "" for any.

    Raises:
        ArgumentError: It is not one of `RELATION_TYPES`.
    """
    relation_type = normalize_relation_type(relation or "")
    if relation_type not in ("", *RELATION_TYPES):
        raise ArgumentError(
            f"{format_option('relation')} must be one of {', '.join(RELATION_TYPES)}; "
            f"got {relation!r}."
        )
    return relation_type
