"""Constants that several packages share. docs/limits.md lists every limit."""

CROP_SIZE = 112  # the side of an aligned face crop, in pixels
CROP_SHAPE = (CROP_SIZE, CROP_SIZE)
MAX_TIGHT_CROP_SIDE = 256  # an image with a longer side is a photo
SMALL_CROP_SIZE = 108  # Dahan and Keller's; such a crop shows the same region as any other
ALIGNED_SHAPES = (CROP_SHAPE, (SMALL_CROP_SIZE, SMALL_CROP_SIZE))  # of files that may be crops
# The left, top, right and bottom of each region in an aligned crop. The eyes include the brows.
FACE_REGIONS = {"eyes": (22, 36, 90, 62), "nose": (41, 62, 71, 82), "mouth": (32, 82, 80, 104)}
MAX_ROWS = 20_000_000  # of a list, also after members are expanded to their images
MAX_SEARCH_SCORES = 200_000_000  # probes times gallery items
