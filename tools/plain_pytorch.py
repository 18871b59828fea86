"""ArcFace-r100 on a GPU as a researcher would write it: the peer of the benchmark's GPU cases.

It has autocast, the channels-last layout, cuDNN's autotuner, and a DataLoader with a worker for
each core and pinned memory. `python plain_pytorch.py FACES FILE` writes seeded weights.
"""

import os
import sys
import time
from collections import OrderedDict
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import cv2
import numpy as np
import torch
from torch import Tensor, nn
from torch.utils.data import DataLoader, Dataset

_STAGES = ((64, 64, 3), (64, 128, 13), (128, 256, 30), (256, 512, 3))  # in, out, unit count
_EMBEDDING_SIZE = 512
_INFERENCE_BATCH_SIZE = 256
_TRAINING_BATCH_SIZE = 64


class _ResidualUnit(nn.Module):
    def __init__(self, in_channels: int, out_channels: int, stride: int) -> None:
        super().__init__()
        self.bn1 = nn.BatchNorm2d(in_channels)
        self.conv1 = nn.Conv2d(in_channels, out_channels, 3, 1, 1, bias=False)
        self.bn2 = nn.BatchNorm2d(out_channels)
        self.prelu = nn.PReLU(out_channels)
        self.conv2 = nn.Conv2d(out_channels, out_channels, 3, stride, 1, bias=False)
        self.bn3 = nn.BatchNorm2d(out_channels)
        nn.init.constant_(self.bn3.weight, 0.2)  # keeps 49 random units numerically stable
        self.downsample = nn.Sequential()
        if stride > 1:
            self.downsample.append(nn.Conv2d(in_channels, out_channels, 1, stride, bias=False))
            self.downsample.append(nn.BatchNorm2d(out_channels))

    def forward(self, inputs: Tensor) -> Any:
        hidden = self.prelu(self.bn2(self.conv1(self.bn1(inputs))))
        return self.bn3(self.conv2(hidden)) + self.downsample(inputs)


class _FaceFiles(Dataset[tuple[np.ndarray, int]]):
    """The JPEG files below `root`, labelled by their top directory."""

    def __init__(self, root: str) -> None:
        self.paths = sorted(map(str, Path(root).rglob("*.jpg")))
        families = [path[len(root) :].split(os.sep)[1] for path in self.paths]
        self.labels = np.unique(families, return_inverse=True)[1]

    def __len__(self) -> int:
        return len(self.paths)

    def __getitem__(self, index: int) -> tuple[Any, int]:
        return cv2.imread(self.paths[index], cv2.IMREAD_COLOR_RGB), self.labels[index]


def load_r100(weights_path: str | None, device: str = "cuda") -> nn.Module:
    """Return IResNet-100 on `device`, with arcface_torch's state dict keys."""
    torch.manual_seed(0)
    torch.backends.cudnn.benchmark = True
    layers: OrderedDict[str, nn.Module] = OrderedDict(
        conv1=nn.Conv2d(3, 64, 3, 1, 1, bias=False), bn1=nn.BatchNorm2d(64), prelu=nn.PReLU(64)
    )
    for stage, (in_channels, out_channels, unit_count) in enumerate(_STAGES, 1):
        units = [_ResidualUnit(out_channels, out_channels, 1) for _ in range(unit_count - 1)]
        layers[f"layer{stage}"] = nn.Sequential(_ResidualUnit(in_channels, out_channels, 2), *units)
    layers.update(
        bn2=nn.BatchNorm2d(512),
        flatten=nn.Flatten(),
        fc=nn.Linear(512 * 7 * 7, _EMBEDDING_SIZE),
        features=nn.BatchNorm1d(_EMBEDDING_SIZE),
    )
    network: Any = nn.Sequential(layers)
    if weights_path:
        network.load_state_dict(torch.load(weights_path))
    return network.to(device, memory_format=torch.channels_last)


def create_loader(root: str, training: bool = False) -> DataLoader[Any]:
    """Return a loader of the faces below `root`, whose workers persist between epochs."""
    return DataLoader(
        _FaceFiles(root),
        _TRAINING_BATCH_SIZE if training else _INFERENCE_BATCH_SIZE,
        shuffle=training,
        drop_last=training,
        num_workers=len(os.sched_getaffinity(0)),
        multiprocessing_context="fork",
        pin_memory=True,
        persistent_workers=True,
    )


@torch.inference_mode()
def embed_faces(network: nn.Module, loader: DataLoader[Any]) -> np.ndarray:
    """Return the embeddings of all of `loader`'s faces."""
    network.eval()
    embeddings = [_run_network(network, images) for images, _ in loader]
    return torch.cat(embeddings).numpy(force=True)


def train_epochs(
    network: nn.Module, training_root: str, validation_root: str, checkpoint_path: Path
) -> Iterator[float]:
    """Run the `paper` recipe without augmentation, and yield the seconds of each epoch.

    Like kinbase, it embeds the validation faces and writes a checkpoint after each epoch.
    """
    training_loader: Any = create_loader(training_root, training=True)
    validation_loader = create_loader(validation_root)
    head = nn.Linear(_EMBEDDING_SIZE, training_loader.dataset.labels.max() + 1).cuda()
    weights = [*network.parameters(), *head.parameters()]
    optimizer = torch.optim.SGD(weights, 1e-4, momentum=0.9, weight_decay=1e-4)
    while True:
        start_time = time.monotonic()
        network.train()
        for images, labels in training_loader:
            logits = head(32 * nn.functional.normalize(_run_network(network, images)))
            nn.functional.cross_entropy(logits, labels.cuda(non_blocking=True)).backward()
            nn.utils.clip_grad_value_(weights, 1.5)
            optimizer.step()
            optimizer.zero_grad()
        embed_faces(network, validation_loader)
        torch.save([network.state_dict(), optimizer.state_dict()], checkpoint_path)
        yield time.monotonic() - start_time


def _run_network(network: nn.Module, images: Tensor) -> Tensor:
    pixels = images.cuda(non_blocking=True).permute(0, 3, 1, 2) / 127.5 - 1
    with torch.autocast("cuda", torch.bfloat16):
        embeddings: Tensor = network(pixels)
    return embeddings.float()


@torch.no_grad()
def _write_seeded_weights(faces_root: str, weights_path: str) -> None:
    """Write random weights, with the BatchNorm statistics of some real faces."""
    network = load_r100(None)
    torch.backends.cudnn.benchmark = False
    for layer in network.modules():
        if isinstance(layer, nn.BatchNorm1d | nn.BatchNorm2d):
            layer.momentum = 1.0
    images, _ = next(iter(DataLoader(_FaceFiles(faces_root), _INFERENCE_BATCH_SIZE, shuffle=True)))
    _run_network(network, images)
    state_dict = {name: tensor.cpu().contiguous() for name, tensor in network.state_dict().items()}
    torch.save(state_dict, weights_path)


if __name__ == "__main__":
    _write_seeded_weights(*sys.argv[1:])
