"""Face alignment: images in, aligned 112×112 crops out, in memory or as a directory."""
