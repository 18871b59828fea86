"""Create the benchmark's inputs. Each is created once, and reused while its directory exists."""

import shutil
import sys
import time
from collections.abc import Callable
from dataclasses import dataclass
from itertools import cycle, islice
from pathlib import Path
from random import Random

from timing import KINBASE_COMMAND, measure_process

from kinbase.cache.file_hashes import MIN_FILE_AGE_SECONDS
from kinbase.io.discovery import require_images
from kinbase.io.hashing import compute_fingerprint

_EMBEDDING_SIZE = 384  # that of SFace after the recipe `best`
_LINEAR_NETWORK = f"""
<ir_version: 8, opset_import: ["" : 17]>
linear (float[N, 3, 112, 112] data) => (float[N, {_EMBEDDING_SIZE}] embeddings) {{
    pooled = AveragePool<kernel_shape = [16, 16], strides = [16, 16]>(data)
    flattened = Flatten(pooled)
    embeddings = Gemm(flattened, weight)
}}
"""
LINEAR_NETWORK_SCALING = "--input-scaling=rgb,127.5,128"


@dataclass(frozen=True)
class Inputs:
    """The inputs in `directory`. Those that need families take them from `aligned`."""

    directory: Path
    aligned: Path

    def copy_images(self, source: Path, count: int) -> Path:
        """Return a directory of `count` images from `source`, which are repeated if needed."""

        def write_images(directory: Path) -> None:
            directory.mkdir()
            paths = [source / name for name in require_images(source)]
            shuffled_paths = Random(0).sample(paths, len(paths))
            for index, path in enumerate(islice(cycle(shuffled_paths), count)):
                # Decoders ignore trailing bytes, which give each copy a distinct hash.
                (directory / f"{index}.jpg").write_bytes(path.read_bytes() + b"%d" % index)
            time.sleep(MIN_FILE_AGE_SECONDS)  # the hashes of newer files are not cached

        return self._create_once(f"{compute_fingerprint(str(source))}-{count}", write_images)

    def copy_families(self, count: int, first_index: int = 0) -> Path:
        """Return a directory of `count` families. Its pair list is `{directory}.csv`."""

        def write_families(directory: Path) -> None:
            for family in sorted(self.aligned.glob("F*"))[first_index : first_index + count]:
                shutil.copytree(family, directory / family.name)

        name = f"families-{first_index}-{count}"
        directory = self._create_once(name, write_families)
        self.run_command(f"{name}.csv", "pairs", directory, f"--count={40 * count}")
        return directory

    def write_random_pairs(self, image_count: int, row_count: int) -> Path:
        """Return a list of random pairs of `copy_images` names, with alternating labels."""
        rng = Random(0)
        lines = (
            f"{index % image_count}.jpg,{rng.randrange(image_count)}.jpg,{index % 2}\n"
            for index in range(row_count)
        )
        return self._create_once(
            f"pairs-{image_count}-{row_count}.csv",
            lambda path: path.write_text("p1,p2,label\n" + "".join(lines)),
        )

    def write_scored_pairs(self, row_count: int) -> Path:
        """Return a list of typed pairs of `aligned`. Its scores are `{path}.scores.csv`."""
        name = f"kin-pairs-{row_count}.csv"
        arguments = ("pairs", self.aligned, "--kin", f"--count={row_count}")

        def repeat_rows(path: Path) -> None:  # FIW has only 250,000 distinct, balanced pairs
            header, *lines = (
                self.run_command(f"distinct-{name}", *arguments).read_text().splitlines()
            )
            rows = (line.partition(",")[2] for line in islice(cycle(lines), row_count))
            text = "".join(f"{index},{row}\n" for index, row in enumerate(rows))
            path.write_text(f"{header}\n{text}")

        path = self._create_once(name, repeat_rows)
        options = ("--track=1", "--threshold=0", "--pairs", path, "--model", self.embed_faces())
        self._create_once(
            f"{name}.scores.csv",
            lambda scores_path: measure_process(
                *(*KINBASE_COMMAND, "submit", *options, "--scores", scores_path),
                *("-qo", self.directory / "decisions.csv"),
            ),
        )
        return path

    def embed_faces(self) -> Path:
        """Return an `.npz` file with the linear network's embeddings of `aligned`."""
        options = ("--model", self.write_linear_network(), LINEAR_NETWORK_SCALING, "--aligned")
        return self.run_command("embeddings.npz", "embed", self.aligned, *options)

    def write_linear_network(self) -> Path:
        """Return a random projection of the pixels, for cases in which no network is timed."""

        def write_network(path: Path) -> None:
            import numpy as np
            import onnx

            weight = np.random.default_rng(0).standard_normal((147, _EMBEDDING_SIZE), np.float32)
            weight -= weight.mean(0)  # or else the brightness would make all embeddings alike
            model = onnx.parser.parse_model(_LINEAR_NETWORK)
            model.graph.initializer.append(onnx.numpy_helper.from_array(weight, "weight"))
            onnx.save(model, path)

        return self._create_once("linear.onnx", write_network)

    def write_seeded_r100(self) -> Path:
        """Return a state dict of r100 with random weights, which a GPU computes."""
        script = Path(__file__).with_name("plain_pytorch.py")
        return self._create_once(
            "r100.pth", lambda path: measure_process(sys.executable, script, self.aligned, path)
        )

    def run_command(self, output_name: str, *arguments: object) -> Path:
        """Return the output of the kinbase command with these `arguments`."""
        return self._create_once(
            output_name, lambda path: measure_process(*KINBASE_COMMAND, *arguments, "-qo", path)
        )

    def _create_once(self, name: str, write: Callable[[Path], object]) -> Path:
        path = self.directory / name
        if not path.exists():
            partial_path = self.directory / f"partial-{time.time_ns()}-{name}"
            write(partial_path)
            partial_path.rename(path)
        return path
