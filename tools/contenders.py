"""The workloads that the benchmark compares, one in each process: contenders.py NAME MODEL INPUT...

`prepare_NAME(MODEL)` loads what it needs, and returns a function that processes one input. A
timestamp is printed after loading, and after each input. Libraries are imported inside the
functions, so that each contender's start-up time includes only its own.
"""

import os
import sys
import time
from collections.abc import Callable
from itertools import batched, islice, pairwise
from pathlib import Path
from typing import Any

TIMESTAMP_PREFIX = "timestamp "
NOTE_PREFIX = "note "
GPU_EPOCH_COUNT = 4

# Takes a directory of images, or an item count as text.
Workload = Callable[[str], object]

_TRAINING_BATCH_SIZE = 16
_FAMILY_COUNT = 570
_LEARNING_RATE = 1e-4
_PROBE_COUNT = 190
_NEIGHBOR_COUNT = 100
_CPU_PROVIDERS = ["CPUExecutionProvider"]


# Embedding


def prepare_kinbase_loaded(model: str, precision: Any = "auto") -> Workload:
    """Embed with a loaded model."""
    import kinbase

    return kinbase.load(model, cache=False, device="cpu", precision=precision).embed


def prepare_kinbase_int8(model: str) -> Workload:
    """Embed with a loaded model, in int8."""
    return prepare_kinbase_loaded(model, "int8")


def prepare_kinbase_fp32(model: str) -> Workload:
    """Embed with a loaded model, in fp32."""
    return prepare_kinbase_loaded(model, "fp32")


def prepare_insightface_batched(model: str) -> Workload:
    """Embed with insightface, in batches of 32."""
    from insightface.model_zoo import get_model

    network = get_model(model, providers=_CPU_PROVIDERS)
    return lambda directory: [
        network.get_feat(list(batch)) for batch in batched(_read_bgr_images(directory), 32)
    ]


def prepare_onnx_runtime(model: str) -> Workload:
    """Embed with ONNX Runtime. SFace's file fixes the batch size at 1."""
    import onnxruntime

    onnxruntime.set_default_logger_severity(3)
    session = onnxruntime.InferenceSession(model, providers=_CPU_PROVIDERS)
    return lambda directory: [
        session.run(None, {"data": _to_rgb_nchw(image)}) for image in _read_bgr_images(directory)
    ]


def prepare_opencv(model: str) -> Workload:
    """Embed with OpenCV's SFace wrapper."""
    import cv2

    network = cv2.FaceRecognizerSF.create(model, "")
    return lambda directory: [network.feature(image) for image in _read_bgr_images(directory)]


# Detection and whole commands


def prepare_kinbase_function(call_json: str) -> Workload:
    """Call an API function.

    Args:
        call_json: A list of the function's name, arguments and keyword arguments. In it, {input} is
            replaced by the input and {output} by an empty directory.
    """
    import json
    import tempfile

    import kinbase

    def call_function(input_path: str) -> object:
        with tempfile.TemporaryDirectory() as output_directory:
            text = call_json.replace("{input}", input_path).replace("{output}", output_directory)
            name, arguments, keyword_arguments = json.loads(text)
            return getattr(kinbase, name)(*arguments, **keyword_arguments)

    return call_function


def prepare_kinbase_verify(models: str) -> Workload:
    """Verify pairs of photos, and note the ratio of the total time to the time inside networks.

    Args:
        models: The face network and the detector, joined by `os.pathsep`.
    """
    import kinbase
    from kinbase.backends.openvino_runner import OpenVinoRunner

    network, detector = models.split(os.pathsep)
    model = kinbase.load(network, detector=detector, cache=False, device="cpu")
    run_network = OpenVinoRunner.__call__
    network_seconds: list[float] = []

    def run_network_timed(runner: OpenVinoRunner, images: Any) -> Any:
        start_time = time.time()
        outputs = run_network(runner, images)
        network_seconds.append(time.time() - start_time)
        return outputs

    def verify_pairs(directory: str) -> None:
        paths = sorted(Path(directory).iterdir())
        network_seconds.clear()
        start_time = time.time()
        for pair in batched(paths, 2):
            model.verify(*pair, face_a=1, face_b=1)
        _print_note(f"{(time.time() - start_time) / sum(network_seconds):.2f}× networks")

    OpenVinoRunner.__call__ = run_network_timed  # type: ignore[method-assign,assignment]
    return verify_pairs


def prepare_kinbase_align(detector: str) -> Workload:
    """Align a directory."""
    from kinbase import align

    return lambda directory: align(
        directory, _create_output_directory(), detector=detector, device="cpu"
    )


def prepare_kinbase_group(models: str) -> Workload:
    """Group an album, and note the face count. `models` is as in `prepare_kinbase_verify`."""
    import kinbase

    network, detector = models.split(os.pathsep)
    model = kinbase.load(network, detector=detector, cache=False, device="cpu")
    return lambda directory: _print_note(
        model.group(directory, output=_create_output_directory())["faces"]
    )


def prepare_insightface_photos(models: str) -> Workload:
    """Run the detection and recognition of insightface's FaceAnalysis, and note the face count.

    Args:
        models: A face network that scales its own input, an SCRFD detector and the detector's input
            side in pixels, joined by `os.pathsep`.
    """
    import cv2
    import onnxruntime
    from insightface.model_zoo import get_model
    from insightface.utils.face_align import norm_crop

    onnxruntime.set_default_logger_severity(3)
    network_path, detector_path, input_side = models.split(os.pathsep)
    detector = get_model(detector_path, providers=_CPU_PROVIDERS)
    detector.prepare(-1, input_size=(int(input_side), int(input_side)))
    session = onnxruntime.InferenceSession(network_path, providers=_CPU_PROVIDERS)

    def embed_faces(path: Path) -> list[object]:
        image = cv2.imread(str(path))
        _, landmarks_by_face = detector.detect(image)
        crops = (norm_crop(image, landmarks) for landmarks in landmarks_by_face)
        return [session.run(None, {"data": _to_rgb_nchw(crop)}) for crop in crops]

    return lambda directory: _print_note(
        sum(len(embed_faces(path)) for path in Path(directory).iterdir())
    )


def prepare_mxnet_loop(prefix: str) -> Workload:
    """Run a network on one image at a time, as the paper's code does; no box decoding or warp."""
    from kinbase.backends.mxnet_runtime import import_mxnet

    mx = import_mxnet()
    symbol, weights, statistics = mx.model.load_checkpoint(prefix, 0)
    module = mx.mod.Module(symbol, label_names=None)
    module.bind([("data", (1, 3, 112, 112))], for_training=False)
    module.set_params(weights, statistics)

    def run_network(image: Any) -> object:
        module.forward(mx.io.DataBatch([mx.nd.ndarray.array(_to_rgb_nchw(image))]), is_train=False)
        return [output.asnumpy() for output in module.get_outputs()]

    return lambda directory: [run_network(image) for image in _read_bgr_images(directory)]


# Training steps


def prepare_kinbase_steps(model: str) -> Workload:
    """Run the `paper` recipe's training steps, with augmentation."""
    import numpy as np

    from kinbase.backends.compute import ComputeConfig
    from kinbase.models.loading import load_model
    from kinbase.training.data.augmentation import augment_images
    from kinbase.training.data.training_set import TrainingSet
    from kinbase.training.objectives.family_head import FamilyHeadObjective
    from kinbase.training.recipe import Recipe
    from kinbase.training.recipe_loading import load_recipe
    from kinbase.training.samplers import Batch
    from kinbase.training.steps.torch_step import TorchStep

    recipe = load_recipe("paper")
    assert isinstance(recipe, Recipe)
    backbone = load_model(model).backbone
    embedding_size = len(backbone.graph.weights[backbone.graph.nodes[-1].inputs[1]])
    labels = np.arange(_FAMILY_COUNT)
    objective = FamilyHeadObjective(
        TrainingSet([], labels, labels), embedding_size, FamilyHeadObjective.Options(scale=32)
    )
    step = TorchStep(backbone, objective, recipe.optimizer, ComputeConfig(device="cpu"))
    rng = np.random.default_rng(0)
    crops = rng.integers(256, size=(_TRAINING_BATCH_SIZE, 112, 112, 3), dtype=np.uint8)

    def run_step(step_index: int) -> None:
        pixels = step.device_context.transfer_images(crops)
        pixels = augment_images(pixels, recipe.augmentation, rng)
        step.train_batch(pixels, Batch(labels[:_TRAINING_BATCH_SIZE]), _LEARNING_RATE, step_index)

    return _repeat_step(run_step)


def prepare_mxnet_steps(prefix: str) -> Workload:
    """Run the same training steps in plain Gluon, without augmentation."""
    from kinbase.backends.mxnet_runtime import import_mxnet

    mx = import_mxnet()
    backbone = mx.gluon.SymbolBlock.imports(
        f"{prefix}-symbol.json", ["data"], f"{prefix}-0000.params"
    )
    network = mx.gluon.nn.HybridSequential()
    network.add(backbone, mx.gluon.nn.Dense(_FAMILY_COUNT))
    network[1].initialize()
    network.hybridize()
    settings = {"learning_rate": _LEARNING_RATE, "momentum": 0.9, "wd": 1e-4, "clip_gradient": 1.5}
    trainer = mx.gluon.Trainer(network.collect_params(), "sgd", settings)
    pixels = mx.nd.random.uniform(0, 255, (_TRAINING_BATCH_SIZE, 3, 112, 112))

    def run_step(_step_index: int) -> None:
        labels = mx.nd.arange(_TRAINING_BATCH_SIZE)
        with mx.autograd.record():
            loss = mx.gluon.loss.SoftmaxCELoss()(network(pixels), labels)
        loss.backward()
        trainer.step(_TRAINING_BATCH_SIZE, ignore_stale_grad=True)
        mx.nd.waitall()

    return _repeat_step(run_step)


def prepare_eager_r100_steps(layout: str) -> Workload:
    """Train r100 as plain modules. `layout` is `channels_last` or `contiguous_format`."""
    from plain_pytorch import load_r100
    from torch import nn

    network = nn.Sequential(load_r100(None, device="cpu"), nn.Linear(512, _FAMILY_COUNT))
    return _train_eagerly(network, layout)


def prepare_eager_sface_steps(layout: str) -> Workload:
    """Train SFace's architecture in the same way."""
    from torch import nn

    def build_layer(
        in_channels: int, out_channels: int, kernel_size: int, stride: int = 1, groups: int = 1
    ) -> nn.Module:
        padding = kernel_size // 2
        convolution = nn.Conv2d(
            in_channels, out_channels, kernel_size, stride, padding, groups=groups, bias=False
        )
        return nn.Sequential(convolution, nn.BatchNorm2d(out_channels), nn.PReLU(out_channels))

    channels = 32
    network = nn.Sequential(build_layer(3, channels, 3))
    for out_channels in (64, 128, 128, 256, 256, *[512] * 6, 1024, 1024):
        stride = 2 if out_channels > channels > 32 else 1
        network.append(build_layer(channels, channels, 3, stride, groups=channels))
        network.append(build_layer(channels, out_channels, 1))
        channels = out_channels
    network.extend([nn.BatchNorm2d(channels), nn.Dropout(0.4), nn.Flatten()])
    network.extend([nn.Linear(channels * 7 * 7, 128), nn.BatchNorm1d(128)])
    network.append(nn.Linear(128, _FAMILY_COUNT))
    return _train_eagerly(network, layout)


def _train_eagerly(network: Any, layout: str) -> Workload:
    """Run steps of SGD in plain PyTorch, in bf16 if the CPU has it."""
    import torch
    from torch import nn

    from kinbase.backends.openvino_runtime import cpu_supports_bf16

    memory_format = getattr(torch, layout)
    network.to(memory_format=memory_format)
    optimizer = torch.optim.SGD(network.parameters(), _LEARNING_RATE, 0.9, weight_decay=1e-4)
    pixels = torch.randn(_TRAINING_BATCH_SIZE, 3, 112, 112).contiguous(memory_format=memory_format)
    uses_bf16 = cpu_supports_bf16()

    def run_step(_step_index: int) -> None:
        with torch.autocast("cpu", torch.bfloat16, uses_bf16):
            loss = nn.functional.cross_entropy(network(pixels), torch.arange(_TRAINING_BATCH_SIZE))
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()

    return _repeat_step(run_step)


# On a GPU


def prepare_plain_pytorch_gpu(weights_path: str) -> Workload:
    """Embed with plain PyTorch."""
    from plain_pytorch import create_loader, embed_faces, load_r100

    network = load_r100(weights_path)
    return lambda directory: embed_faces(network, create_loader(directory))


def prepare_kinbase_gpu(model: str) -> Workload:
    """Embed with a loaded model. Like its peer, it takes the faces for aligned."""
    import kinbase

    return kinbase.load(model, cache=False, device="cuda", aligned=True).embed


def prepare_plain_pytorch_epochs(weights_path: str) -> Workload:
    """Train in plain PyTorch, and note each epoch's seconds.

    The input is the training and the validation directory, joined by `os.pathsep`.
    """
    from plain_pytorch import load_r100, train_epochs

    def train_model(directories: str) -> None:
        training_root, validation_root = directories.split(os.pathsep)
        path = Path(_create_output_directory(), "checkpoint.pt")
        epoch_seconds = train_epochs(load_r100(weights_path), training_root, validation_root, path)
        _print_note(list(islice(epoch_seconds, GPU_EPOCH_COUNT)))

    return train_model


def prepare_kinbase_epochs(model: str, compile: bool = False) -> Workload:
    """Run the `paper` recipe, as `prepare_plain_pytorch_epochs` does."""
    import kinbase

    def train_model(directories: str) -> None:
        training_root, validation_root = directories.split(os.pathsep)
        result = kinbase.finetune(
            model=model,
            train=training_root,
            val=validation_root,
            output=_create_output_directory(),
            overrides={"epochs": GPU_EPOCH_COUNT},
            compile=compile,
            device="cuda",
            aligned=True,
        )
        end_times = [record["seconds"] for record in result["history"]]
        _print_note([end - start for start, end in pairwise(end_times)])

    return train_model


def prepare_kinbase_compiled_epochs(model: str) -> Workload:
    """Run the same with `torch.compile`, as a run of 50 epochs does by default."""
    return prepare_kinbase_epochs(model, compile=True)


# Nearest-neighbour search


def prepare_kinbase_nearest(max_gallery_size: str) -> Workload:
    """Search a random gallery with `kinbase.nearest`."""
    from kinbase import nearest

    probes, gallery = _generate_embeddings(int(max_gallery_size))
    return lambda size: nearest(probes, gallery[: int(size)], _NEIGHBOR_COUNT)


def prepare_faiss_flat(max_gallery_size: str) -> Workload:
    """Search a random gallery with Faiss's flat search, without copying it into an index."""
    import faiss

    probes, gallery = _generate_embeddings(int(max_gallery_size))
    return lambda size: faiss.knn(
        probes, gallery[: int(size)], _NEIGHBOR_COUNT, faiss.METRIC_INNER_PRODUCT
    )


def _generate_embeddings(gallery_size: int) -> tuple[Any, Any]:
    """Return probes and an L2-normalised gallery, without a temporary copy of the gallery."""
    import numpy as np

    gallery = np.random.default_rng(0).standard_normal((gallery_size, 512), np.float32)
    gallery /= np.sqrt(np.einsum("nd,nd->n", gallery, gallery))[:, None]
    probes = gallery[:_PROBE_COUNT] + gallery[_PROBE_COUNT : 2 * _PROBE_COUNT]
    return probes, gallery


def _repeat_step(run_step: Callable[[int], None]) -> Workload:
    def run_steps(image_count: str) -> None:
        for step_index in range(max(1, int(image_count) // _TRAINING_BATCH_SIZE)):
            run_step(step_index)

    return run_steps


def _read_bgr_images(directory: str) -> list[Any]:
    import cv2

    return [cv2.imread(str(path)) for path in sorted(Path(directory).iterdir())]


def _to_rgb_nchw(bgr_image: Any) -> Any:
    return bgr_image[None, :, :, ::-1].transpose(0, 3, 1, 2).astype("float32", order="C")


def _create_output_directory() -> str:
    import tempfile

    return tempfile.mkdtemp()  # the benchmark sets TMPDIR, and deletes it


def _print_note(note: object) -> None:
    print(f"{NOTE_PREFIX}{note}")


def main() -> None:
    os.environ["ORT_DISABLE_TELEMETRY"] = "1"
    name, model, *inputs = sys.argv[1:]
    run_workload = globals()[f"prepare_{name}"](model)
    print(f"{TIMESTAMP_PREFIX}{time.time()}")
    for workload_input in inputs:
        run_workload(workload_input)
        print(f"{TIMESTAMP_PREFIX}{time.time()}")


if __name__ == "__main__":
    main()
