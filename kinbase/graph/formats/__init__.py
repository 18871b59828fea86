"""Convert between graphs and ONNX files, MXNet checkpoints, state dicts and PyTorch modules."""
