"""The published weights that a user can select by name."""

import os
from dataclasses import dataclass

from kinbase.graph.preprocessing import CENTERED_PIXELS, RAW_PIXELS, Preprocessing
from kinbase.graph.roles import Role

DEFAULT_MODEL = "arcface-r100"
DEFAULT_DETECTOR = "retinaface-mnet025"
MTCNN_FILE_NAMES = ("pnet.pt", "rnet.pt", "onet.pt")  # in the order of its stages

_INSIGHTFACE_URL = "https://github.com/deepinsight/insightface"
_PACKS_URL = f"{_INSIGHTFACE_URL}/releases/download/model-zoo"
_FORMER_PACKS_URL = f"{_INSIGHTFACE_URL}/releases/download/v0.7"  # serves the same files
_FACEXLIB_URL = "https://github.com/xinntao/facexlib/releases/download/v0.1.0"
_HUB_URL = "https://huggingface.co"
_BUFFALO_L_SHA256 = "80ffe37d8a5940d59a7384c201a2a38d4741f2f3c51eef46ebb28218a7b0ca2f"
_NON_COMMERCIAL_TERMS = "non-commercial research"
_WIDER_FACE_TERMS = "MIT code; trained on WIDER FACE"


@dataclass(frozen=True)
class RegistryEntry:
    """One published network.

    Attributes:
        name: The name that selects it.
        role: Whether it embeds or detects faces.
        file_name: The name of its weights file, or of its MXNet symbol file.
        megabytes: The approximate size of the weights.
        terms: The licence or terms of use.
        url: The address of the file or of a zip archive that contains it. Without `sha256`, a
            page from which the user downloads the file manually.
        sha256: The hash of the concatenated `file_names`, or None if kinbase cannot download them.
        zip_sha256: The hash of the archive, if `url` points to one.
        insightface_directory: The subdirectory of `~/.insightface/models` that may have the file.
        preprocessing: The input scaling, if the file does not determine it.
        other_file_names: Further files of the archive that belong to the network.
    """

    name: str
    role: Role
    file_name: str
    megabytes: int
    terms: str
    url: str
    sha256: str | None = None
    zip_sha256: str | None = None
    insightface_directory: str | None = None
    preprocessing: Preprocessing | None = None
    other_file_names: tuple[str, ...] = ()

    @property
    def file_names(self) -> tuple[str, ...]:
        """The names of all files that are downloaded, which share a directory."""
        return (self.file_name, *self.other_file_names)

    @property
    def urls(self) -> list[str]:
        """`url` and its mirror, if any, in the order to try them."""
        mirror_url = self.url.replace(_PACKS_URL, _FORMER_PACKS_URL)
        return [self.url] if mirror_url == self.url else [self.url, mirror_url]


def get_default_detector(fallback: str = DEFAULT_DETECTOR) -> str:
    """Return the value of KINBASE_DETECTOR, or `fallback` if it is unset or empty."""
    return os.environ.get("KINBASE_DETECTOR") or fallback


_ENTRIES = (
    RegistryEntry(
        name=DEFAULT_MODEL,
        role="embedder",
        file_name="glintr100.onnx",
        megabytes=261,
        terms=_NON_COMMERCIAL_TERMS,
        url=f"{_PACKS_URL}/antelopev2.zip",
        sha256="4ab1d6435d639628a6f3e5008dd4f929edf4c4124b1a7169e1048f9fef534cdf",
        zip_sha256="8e182f14fc6e80b3bfa375b33eb6cff7ee05d8ef7633e738d1c89021dcf0c5c5",
        insightface_directory="antelopev2",
        preprocessing=CENTERED_PIXELS,
    ),
    RegistryEntry(
        name="arcface-r50",
        role="embedder",
        file_name="w600k_r50.onnx",
        megabytes=174,
        terms=_NON_COMMERCIAL_TERMS,
        url=f"{_PACKS_URL}/buffalo_l.zip",
        sha256="4c06341c33c2ca1f86781dab0e829f88ad5b64be9fba56e56bc9ebdefc619e43",
        zip_sha256=_BUFFALO_L_SHA256,
        insightface_directory="buffalo_l",
        preprocessing=CENTERED_PIXELS,
    ),
    RegistryEntry(
        name="arcface_r100_v1",
        role="embedder",
        file_name="model-symbol.json",
        megabytes=261,
        terms=_NON_COMMERCIAL_TERMS,
        url=f"{_INSIGHTFACE_URL}/wiki/Model-Zoo",
        insightface_directory="arcface_r100_v1",
    ),
    RegistryEntry(
        name="auraface",
        role="embedder",
        file_name="glintr100.onnx",
        megabytes=261,
        terms="Apache-2.0",
        url=f"{_HUB_URL}/fal/AuraFace-v1/resolve/main/glintr100.onnx",
        sha256="a7933ea5330113b01c9b60351d8f4c33003f145d8470ac5f0e52ee2effe25c60",
        insightface_directory="auraface",
        preprocessing=CENTERED_PIXELS,
    ),
    RegistryEntry(
        name="adaface-ir101",
        role="embedder",
        file_name="model.safetensors",
        megabytes=261,
        terms="research",
        url=f"{_HUB_URL}/minchul/cvlface_adaface_ir101_webface12m/resolve/main/model.safetensors",
        sha256="2ea535a43877bd3de8091903935c783ce335be66a9f8917fae9a7a18ae4bbf56",
        preprocessing=CENTERED_PIXELS,
    ),
    RegistryEntry(
        name="sface",
        role="embedder",
        file_name="face_recognition_sface_2021dec.onnx",
        megabytes=39,
        terms="Apache-2.0",
        url=f"{_HUB_URL}/opencv/face_recognition_sface/resolve/main/face_recognition_sface_2021dec.onnx",
        sha256="0ba9fbfa01b5270c96627c4ef784da859931e02f04419c829e83484087c34e79",
        preprocessing=RAW_PIXELS,
    ),
    RegistryEntry(
        name="sphereface-20",
        role="embedder",
        file_name="sphere20a_20171020.pth",
        megabytes=112,
        terms="research",
        url="https://github.com/clcarwin/sphereface_pytorch",
    ),
    RegistryEntry(
        name="vgg-face",
        role="embedder",
        file_name="vgg_face_dag.pth",
        megabytes=580,
        terms=_NON_COMMERCIAL_TERMS,
        url="https://www.robots.ox.ac.uk/~albanie/models/pytorch-mcn/vgg_face_dag.pth",
        sha256="f070b241e3faf17a08c78f8700d334413230bac5de7fbcfd01b3cf05ce10de1a",
    ),
    RegistryEntry(
        name=DEFAULT_DETECTOR,
        role="detector",
        file_name="detection_mobilenet0.25_Final.pth",
        megabytes=2,
        terms=_WIDER_FACE_TERMS,
        url=f"{_FACEXLIB_URL}/detection_mobilenet0.25_Final.pth",
        sha256="2979b33ffafda5d74b6948cd7a5b9a7a62f62b949cef24e95fd15d2883a65220",
    ),
    RegistryEntry(
        name="retinaface-r50",
        role="detector",
        file_name="detection_Resnet50_Final.pth",
        megabytes=109,
        terms=_WIDER_FACE_TERMS,
        url=f"{_FACEXLIB_URL}/detection_Resnet50_Final.pth",
        sha256="6d1de9c2944f2ccddca5f5e010ea5ae64a39845a86311af6fdf30841b0a5a16d",
    ),
    RegistryEntry(
        name="retinaface_r50_v1",
        role="detector",
        file_name="R50-symbol.json",
        megabytes=118,
        terms=_NON_COMMERCIAL_TERMS,
        url=f"{_INSIGHTFACE_URL}/tree/master/detection/retinaface",
        insightface_directory="retinaface_r50_v1",
    ),
    RegistryEntry(
        name="scrfd-10g",
        role="detector",
        file_name="det_10g.onnx",
        megabytes=17,
        terms=_NON_COMMERCIAL_TERMS,
        url=f"{_PACKS_URL}/buffalo_l.zip",
        sha256="5838f7fe053675b1c7a08b633df49e7af5495cee0493c7dcf6697200b85b5b91",
        zip_sha256=_BUFFALO_L_SHA256,
        insightface_directory="buffalo_l",
    ),
    RegistryEntry(
        name="mtcnn",
        role="detector",
        file_name=MTCNN_FILE_NAMES[0],
        other_file_names=MTCNN_FILE_NAMES[1:],
        megabytes=2,
        terms=_WIDER_FACE_TERMS + " and CelebA",
        url="https://files.pythonhosted.org/packages/ed/2e/"
        "2d56386bc2f834cdc683743903852cf1428b4e5ee119f16cf808b589d3cd/"
        "facenet_pytorch-2.6.0-py3-none-any.whl",
        sha256="743721dfef3c9612636462a252c4e3d23c1fab4031274a9692fe3c587dbf1fe5",
        zip_sha256="ecb82b27beb226d106f2219efe8f829b01b87a8595badd01545679bdb9f19cca",
    ),
)
REGISTRY = {entry.name: entry for entry in _ENTRIES}
