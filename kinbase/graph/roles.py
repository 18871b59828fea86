"""The two roles of a network: it embeds faces, or it detects them."""

from typing import Literal

from kinbase.errors import UnsupportedModelError, format_option

Role = Literal["embedder", "detector"]


def make_wrong_role_error(model_name: object, actual_role: Role) -> UnsupportedModelError:
    """Return the error for a model of `actual_role` that was passed for the other role."""
    if actual_role == "detector":
        return UnsupportedModelError(
            f"{model_name} is a face detector, not an embedder: "
            f"pass it as {format_option('detector')}."
        )
    return UnsupportedModelError(
        f"{model_name} is a face embedder, not a detector: pass it as {format_option('model')}."
    )
