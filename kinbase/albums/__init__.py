"""Group the faces of a photo album into people, and suggest each person's likely relatives."""
