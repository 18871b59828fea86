"""Imports OpenCV, and names the packages to install if its system libraries are missing."""

from kinbase.errors import DependencyError

try:
    import cv2
except ImportError as error:
    if "cannot open shared object file" not in str(error):
        raise
    library_name = str(error).partition(":")[0]
    raise DependencyError(
        f"OpenCV needs {library_name}: run `apt-get install libgl1 libglib2.0-0`, "
        "or `dnf install mesa-libGL glib2`."
    ) from None

__all__ = ["cv2"]
