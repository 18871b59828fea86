"""The algorithm versions in cache keys. Increment one when a change alters its stage's result."""

# Decoding, detection and warping of an image's faces. Manifests record this version, so
# incrementing it makes `align` redo its crops. Checkpoints do not, and still resume.
ALIGNMENT_VERSION = 3
# The conversion of transparent and wide samples, which a JPEG lacks, to 8-bit RGB. Manifests record
# it for given landmarks. Increment `ALIGNMENT_VERSION` and `EMBEDDING_VERSION` with it.
PIXEL_FORMAT_VERSION = 1
# Detection of all faces in an image.
ALL_FACES_VERSION = 3
# The computation from an aligned image file to an embedding, including compiled networks.
EMBEDDING_VERSION = 3
# The projection that is fitted to pooled features.
POOLED_FEATURES_VERSION = 1
