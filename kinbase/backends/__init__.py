"""Run a graph on a batch of images, with OpenVINO, PyTorch or MXNet."""
