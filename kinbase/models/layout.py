"""The file names in a model directory. Importing them loads no other library."""

METADATA_FILE = "model.json"
NETWORK_FILE = "network.onnx"
EMBEDDINGS_FILE = "embeddings.npz"  # in format 4, the copy in a model of precomputed embeddings
CHECKPOINT_FILE = "checkpoint.safetensors"  # exists only while a training run is unfinished
RUN_LOG_FILE = "training.csv"
