"""Time kinbase's commands and functions against other libraries, under Linux.

Each case runs on a small and a large input. Every contender is a separate process, so its start-up
time and peak memory are measured too. Ratios are relative to each table's first row. The
cases that start with gpu_ run only if they are named, and the others run on the CPU.
"""

import json
import os
import statistics
import sys
import tempfile
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import click
from inputs import LINEAR_NETWORK_SCALING, Inputs
from timing import (
    CONTENDER_COMMAND,
    KINBASE_COMMAND,
    Comparison,
    Installation,
    measure_process,
    print_table,
)

_CASE_PREFIX = "time_"
_GPU_CASE_PREFIX = "gpu_"
_START_UP_ROUND_COUNT = 9


@dataclass(frozen=True)
class Benchmark:
    """The benchmark's cases, one `time_` method each. The other attributes are `main`'s options."""

    inputs: Inputs
    installations: list[Installation]  # the peer, if there is one, and then this kinbase
    aligned: Path
    validation: Path | None
    validation_pairs: Path | None
    raw: Path
    sface: str
    detector: str
    scrfd: str
    photos: Path | None
    r100: str
    r50: str
    rounds: int
    scale: float

    def time_embed_r100(self) -> None:
        onnx_path = self._export_r100()
        with self._compare_on_images("Embed, r100", (8, 256), self.aligned) as comparison:
            comparison.add_contender("insightface_batched", onnx_path)
            self._add_embedding_contenders(comparison, onnx_path)

    def time_embed_sface(self) -> None:
        with self._compare_on_images("Embed, SFace", (8, 2000), self.aligned) as comparison:
            comparison.add_contender("opencv", self.sface)
            comparison.add_contender("onnx_runtime", self.sface)
            self._add_embedding_contenders(comparison, self.sface)

    def time_embed_int8(self) -> None:
        faces = self.inputs.copy_images(self.aligned, 16)
        options = ("--faces", faces, "--pairs", self.inputs.write_random_pairs(16, 64))
        for name, model, count in (("r100", self._export_r100(), 256), ("SFace", self.sface, 2000)):
            model_directory = self.inputs.run_command(
                f"{name}-int8", "calibrate", "--model", model, "--precision=int8", *options
            )
            with self._compare_on_images(f"Embed, {name}", (8, count), self.aligned) as comparison:
                comparison.add_contender("kinbase_fp32", model_directory)
                comparison.add_contender("kinbase_int8", model_directory)

    def time_align(self) -> None:
        with self._compare_on_images("Align", (8, 2000), self.raw) as comparison:
            comparison.add_contender("mxnet_loop", self.r50)
            comparison.add_contender("kinbase_align", self.r50)
            comparison.add_contender("kinbase_align", self.detector)
            comparison.add_command("align", "{input}", "{output}", "--detector", self.detector)

    def time_group(self) -> None:
        if not (self.photos and self.scrfd):
            raise click.UsageError("The case group needs --photos and --scrfd.")
        with self._compare_on_images("Photos, SFace", (4, 200), self.photos) as comparison:
            for input_side in ("640", "960"):
                models = os.pathsep.join([self.sface, self.scrfd, input_side])
                comparison.add_contender("insightface_photos", models, label=input_side)
            for detector in (self.detector, self.scrfd):
                models = os.pathsep.join([self.sface, detector])
                comparison.add_contender("kinbase_group", models, label=Path(detector).stem[:12])
            comparison.add_command_and_function(
                "group", "{input}", model=self.sface, cache=False, output="{output}"
            )

    def time_verify(self) -> None:
        models = os.pathsep.join([self.sface, self.detector])
        title = "Verify, pairs of raw faces"
        with self._compare_on_images(title, (2, 200), self.raw) as comparison:
            comparison.add_contender("kinbase_verify", models, label="loaded")
        with self._compare_on_images("Verify, two raw faces", (2, 2), self.raw) as comparison:
            comparison.add_command_and_function(
                "verify", "{input}/0.jpg", "{input}/1.jpg", model=self.sface, cache=False
            )

    def time_search(self) -> None:
        with self._compare_on_images("Search raw faces", (8, 2000), self.raw) as comparison:
            comparison.add_command_and_function(
                "search", "{input}/0.jpg", "{input}", model=self.sface, cache=False
            )

    def time_check(self) -> None:
        with self._compare_on_families("Check") as comparison:
            comparison.add_command_and_function("check", "{input}", "{input}.csv")

    def time_evaluate(self) -> None:
        lists = {"faces": "{input}", "pairs": "{input}.csv"}
        with self._compare_on_families("Evaluate") as comparison:
            comparison.add_command_and_function(
                "evaluate", track=1, model=self.sface, cache=False, **lists
            )

    def time_finetune(self) -> None:
        family_count, _ = self._scale_counts((30, 200))
        validation_root = self.inputs.copy_families(family_count, first_index=200)
        directories = {"train": "{input}", "val": validation_root, "output": "{output}"}
        with self._compare_on_families("Fine-tune with best") as comparison:
            comparison.add_command_and_function(
                "finetune", recipe="best", model=self.sface, cache=False, **directories
            )

    def time_best(self) -> None:
        if not (self.validation and self.validation_pairs):
            raise click.UsageError("The case best needs --validation and --validation-pairs.")
        training_root = self.aligned
        if self.scale < 1:
            family_count = len([*self.aligned.glob("F*")])
            training_root = self.inputs.copy_families(self._scale_counts((20, family_count))[1])
        options = (
            *("--recipe=best", "--model", self.sface, "--train", training_root),
            *("--val", self.validation, "--val-pairs", self.validation_pairs, "--json"),
        )
        rows = []
        for label, command, _ in self.installations * self.rounds:
            with tempfile.TemporaryDirectory() as directory:
                process = measure_process(
                    *command, "finetune", *options, "-qo", f"{directory}/best", home=Path(directory)
                )
            times = (f"{process.seconds:.1f} s", f"{process.cpu_seconds:.1f} s")
            auc = json.loads(process.stdout)["auc"]
            rows.append([label, *times, process.peak_mib, f"{auc:.4f}"])
        if rows:
            header = ["", "wall time", "CPU time", "peak MiB", "validation AUC"]
            print_table("Fine-tune with best, cold cache", header, rows)

    def time_score(self) -> None:
        counts = self._scale_counts((5000, 400_000))
        lists = [self.inputs.write_scored_pairs(count) for count in counts]
        arguments_by_command: dict[str, tuple[object, ...]] = {
            "score": ("{input}.scores.csv", "--faces", self.aligned),
            "evaluate": ("--model", self.inputs.embed_faces()),
        }
        for name, arguments in arguments_by_command.items():
            with Comparison(f"{name}, by pairs", counts, lists, self.rounds) as comparison:
                self._add_installations(
                    comparison, name, *arguments, "--track=1", "--pairs={input}"
                )

    def time_submit_again(self) -> None:
        counts = self._scale_counts((5000, 200_000))
        directories = [self.inputs.copy_images(self.aligned, count) for count in counts]
        arguments = (
            *("--model", self.inputs.write_linear_network(), LINEAR_NETWORK_SCALING),
            *("--faces={input}", "--pairs={input}.csv", "--track=1", "--threshold=0.1"),
            "--output={output}/submission.zip",
        )
        for count, directory in zip(counts, directories, strict=True):
            pairs = self.inputs.write_random_pairs(count, 2 * count)
            Path(f"{directory}.csv").write_bytes(pairs.read_bytes())
        for title, round_count in (("first run", 1), ("again", self.rounds)):
            title = f"submit, {title}, by faces, with twice as many pairs"
            with Comparison(title, counts, directories, round_count) as comparison:
                self._add_installations(comparison, "submit", *arguments)

    def time_steps_r100(self) -> None:
        with self._compare_on_counts("Training steps, r100", (16, 32)) as comparison:
            comparison.add_contender("eager_r100_steps", "channels_last")
            comparison.add_contender("eager_r100_steps", "contiguous_format")
            comparison.add_contender("kinbase_steps", self.r100)

    def time_steps_mxnet(self) -> None:
        with self._compare_on_counts("Training steps, r100", (16, 32)) as comparison:
            comparison.add_contender("mxnet_steps", self.r100)
            comparison.add_contender("kinbase_steps", self.r100)

    def time_steps_sface(self) -> None:
        with self._compare_on_counts("Training steps, SFace", (32, 320)) as comparison:
            comparison.add_contender("eager_sface_steps", "channels_last")
            comparison.add_contender("kinbase_steps", self.sface)

    def time_rank(self) -> None:
        counts = (4000, 1_000_000)
        _, gallery_size = self._scale_counts(counts)
        with self._compare_on_counts(
            "Top 100 for 190 probes, by gallery size", counts
        ) as comparison:
            comparison.add_contender("faiss_flat", gallery_size)
            comparison.add_contender("kinbase_nearest", gallery_size)

    def time_start_up(self) -> None:
        _, image_count = self._scale_counts((8, 5226))  # the sizes of RFIW's test list
        _, row_count = self._scale_counts((8, 39_743))
        submit_command = (
            *(*KINBASE_COMMAND, "submit", "--model", self.sface),
            *("--faces", self.inputs.copy_images(self.aligned, image_count)),
            *("--pairs", self.inputs.write_random_pairs(image_count, row_count)),
            *("--track=1", "--threshold=0.1", "--device=cpu"),
            *("-qo", self.inputs.directory / "submission.zip"),
        )
        measure_process(*submit_command)  # fills the cache
        if self.rounds:
            _compare_with_imports("--help", (*KINBASE_COMMAND, "--help"), "import click")
            _compare_with_imports("submit, warm cache", submit_command, "import numpy, pandas")

    def time_gpu_embed(self) -> None:
        weights_path = self.inputs.write_seeded_r100()
        with self._compare_on_images(
            "Embed, r100, GPU", (5120, 51_200), self.aligned
        ) as comparison:
            comparison.add_contender("plain_pytorch_gpu", weights_path)
            comparison.add_contender("kinbase_gpu", weights_path)

    def time_gpu_train(self) -> None:
        if not self.validation:
            raise click.UsageError("The case gpu_train needs --validation.")
        arguments = (
            self.inputs.write_seeded_r100(),
            f"{self.aligned}{os.pathsep}{self.validation}",
        )
        rows = []
        later_seconds = []
        for name in ("plain_pytorch_epochs", "kinbase_epochs", "kinbase_compiled_epochs"):
            process = measure_process(*CONTENDER_COMMAND, name, *arguments)
            first_seconds, *other_seconds = json.loads(process.note)
            later_seconds.append(statistics.mean(other_seconds))
            times = [
                f"{time:.1f} s" for time in (process.seconds, first_seconds, later_seconds[-1])
            ]
            rows.append([name, *times, f"{later_seconds[0] / later_seconds[-1]:.2f}"])
        header = ["", "whole process", "first epoch", "a later epoch", "ratio"]
        print_table("paper, r100, GPU, with validation and checkpoints", header, rows)

    def _export_r100(self) -> Path:
        return self.inputs.run_command("r100.onnx", "export", self.r100)

    def _scale_counts(self, counts: tuple[int, int]) -> tuple[int, int]:
        small_count, large_count = counts
        large_count = max(2, round(self.scale * large_count))
        return min(small_count, large_count), large_count

    def _compare_on_counts(self, title: str, counts: tuple[int, int]) -> Comparison:
        counts = self._scale_counts(counts)
        return Comparison(title, counts, counts, self.rounds)

    def _compare_on_images(self, title: str, counts: tuple[int, int], source: Path) -> Comparison:
        counts = self._scale_counts(counts)
        directories = [self.inputs.copy_images(source, count) for count in counts]
        return Comparison(title, counts, directories, self.rounds)

    def _compare_on_families(self, title: str) -> Comparison:
        counts = self._scale_counts((20, 200))
        directories = [self.inputs.copy_families(count) for count in counts]
        return Comparison(f"{title}, by families", counts, directories, self.rounds)

    def _add_installations(self, comparison: Comparison, name: str, *arguments: object) -> None:
        for installation in self.installations:
            comparison.add_command(name, *arguments, installation=installation)

    def _add_embedding_contenders(self, comparison: Comparison, model: object) -> None:
        # The first use compiles the network, so it is reported apart from the comparison.
        first_run = measure_process(
            *(*KINBASE_COMMAND, "embed", self.inputs.copy_images(self.aligned, 8)),
            *("--model", model, "--no-cache", "-qo", self.inputs.directory / "first.npz"),
        )
        click.echo(f"First run of {Path(str(model)).stem}, 8 faces: {first_run.seconds:.2f} s")
        comparison.add_contender("kinbase_loaded", model)
        arguments = ("{input}", "--model", model, "--no-cache", "--output={output}/all.npz")
        comparison.add_command("embed", *arguments)
        # Like the peers, this does not check that the faces are aligned.
        comparison.add_command("embed", *arguments, "--aligned", label="command, --aligned")


def _compare_with_imports(title: str, command: tuple[object, ...], import_statement: str) -> None:
    """Print the median time of `command`, and its ratio to a process that only imports."""
    command_seconds = []
    import_seconds = []
    for _ in range(_START_UP_ROUND_COUNT):
        command_seconds.append(measure_process(*command).seconds)
        import_seconds.append(measure_process(sys.executable, "-c", import_statement).seconds)
    median_seconds = statistics.median(command_seconds)
    ratio = median_seconds / statistics.median(import_seconds)
    click.echo(f"\n{title}: {median_seconds:.3f} s, {ratio:.2f} times `{import_statement}`")


CASE_NAMES = [
    name.removeprefix(_CASE_PREFIX) for name in vars(Benchmark) if name.startswith(_CASE_PREFIX)
]


@click.command(help=__doc__)
@click.argument("cases", nargs=-1, type=click.Choice(CASE_NAMES))
@click.option("--aligned", required=True, type=Path, help="230 families or more, as 112×112 crops.")
@click.option("--validation", type=Path, help="Other families' crops, for best and gpu_train.")
@click.option("--validation-pairs", type=Path, help="Labelled pairs of those crops, for best.")
@click.option("--raw", type=Path, help="A directory of FIW's 108×124 crops.")
@click.option("--sface", default="", help="SFace's .onnx file.")
@click.option("--detector", default="retinaface-mnet025", show_default=True)
@click.option("--scrfd", default="", help="An SCRFD detector's .onnx file.")
@click.option("--photos", type=Path, help="A directory of 12-megapixel JPEG photos.")
@click.option("--r100", default="", help="The prefix of an MXNet ArcFace-r100 checkpoint.")
@click.option("--r50", default="", help="The prefix of an MXNet RetinaFace-R50 checkpoint.")
@click.option(
    "--peer", type=Path, help="Another kinbase executable, for best, score and submit_again."
)
@click.option("--work-directory", type=Path, help="Keep the inputs and the caches here, for reuse.")
@click.option("--scale", default=1.0, help="A factor for the size of each large input.")
@click.option(
    "--rounds",
    default=2,
    type=click.IntRange(0),
    show_default=True,
    help="0 only prepares the inputs.",
)
def main(
    cases: tuple[str, ...], peer: Path | None, work_directory: Path | None, **options: Any
) -> None:
    cpu_cases = [name for name in CASE_NAMES if not name.startswith(_GPU_CASE_PREFIX)]
    cases = cases or tuple(cpu_cases)
    uses_cpu = any(case in cpu_cases for case in cases)
    if uses_cpu and not set(cases).issubset(cpu_cases):
        raise click.UsageError("Name either CPU cases or GPU cases.")
    if uses_cpu and not (options["raw"] and options["sface"]):
        raise click.UsageError("The CPU cases need --raw and --sface.")
    if uses_cpu:
        os.environ["CUDA_VISIBLE_DEVICES"] = ""
    with tempfile.TemporaryDirectory() as temporary_directory:
        directory = (work_directory or Path(temporary_directory)).absolute()
        directory.mkdir(parents=True, exist_ok=True)
        installations = [Installation("kinbase", KINBASE_COMMAND, directory / "home")]
        if peer:
            installations.insert(0, Installation("peer", (peer,), directory / "peer-home"))
        os.environ.update(
            KINBASE_HOME=str(directory / "home"),
            KINBASE_DETECTOR=options["detector"],
            TMPDIR=temporary_directory,
        )
        benchmark = Benchmark(Inputs(directory, options["aligned"]), installations, **options)
        for case in cases:
            getattr(benchmark, f"{_CASE_PREFIX}{case}")()


if __name__ == "__main__":
    main()
