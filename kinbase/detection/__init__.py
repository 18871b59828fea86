"""Face detection: images in, bounding boxes and five landmarks out."""
