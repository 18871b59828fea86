"""One objective module is a whole method: its inputs, losses, optimizer, scores and weights."""

import shutil
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from helpers import l2_normalize, read_csv
from safetensors.numpy import load_file
from torch import nn
from torch.nn import functional as F

import kinbase
from kinbase.backends.torch_network import GraphModule
from kinbase.embedding.encoder import CropEncoder
from kinbase.errors import (
    ArgumentError,
    CheckpointError,
    PluginError,
    RecipeError,
    UnsupportedModelError,
)
from kinbase.graph.blocks import find_blocks
from kinbase.io.decoding import DecodedImage
from kinbase.models.loading import load_model
from kinbase.training.objectives import Objective

SHORT_RUN = {
    "epochs": 2,
    "batch_size": 16,
    "sampler.steps_per_epoch": 2,
    "optimizer.rate": 1e-2,
    "fall_back": False,
}


class MapMethod(Objective):
    """Scores by a learned mix of two cosines: of the embeddings, and of a map's channel means."""

    name = "test-map-method"
    needs_pairs = True
    needs_feature_maps = {"middle": -2}  # noqa: RUF012
    needs_attributes = {"site": "category", "year": "number"}  # noqa: RUF012
    unsaved_modules = ("site_classifier",)
    shortlist_size = 5

    def __init__(self, data, embedding_size, options):
        super().__init__()
        self.register_labels("sites", data.attributes["site"])
        self.register_buffer("years", torch.from_numpy(data.attributes["year"]))
        self.mix_logit = nn.Parameter(torch.zeros(()))
        self.site_classifier = nn.Linear(embedding_size, int(data.attributes["site"].max()) + 1)

    def forward(self, embeddings, rows, middle):
        logits = self.site_classifier(embeddings)
        return {
            "kinship": -self.score_pairs(embeddings, "", middle).mean(),
            "site": F.cross_entropy(logits, self.sites[rows], ignore_index=-1),
        }

    def score_pairs(self, embeddings, relation, middle):
        cosines = F.cosine_similarity(*embeddings.chunk(2))
        map_cosines = F.cosine_similarity(*middle.mean((2, 3)).chunk(2))
        return torch.lerp(cosines, map_cosines, self.mix_logit.sigmoid())

    def create_optimizer(self, network_parameters):
        return torch.optim.Adam(self.parameters(), lr=0.1)


def compute_expected_scorer(model_directory, root):
    """Return `MapMethod`'s score of two paths and their cosine, computed from the graph."""
    model = load_model(model_directory)
    graph = model.backbone.graph.copy()
    graph.output_names.append(find_blocks(graph)[-2].output)
    paths = sorted(path.relative_to(root).as_posix() for path in root.rglob("*.jpg"))
    crops = np.stack([DecodedImage(root / path).get_pixels() for path in paths])
    pixels = torch.from_numpy(crops).permute(0, 3, 1, 2).float()
    with torch.no_grad():
        embeddings, maps = GraphModule(graph).eval()(model.preprocessing.normalize_pixels(pixels))
    vectors = dict(zip(paths, l2_normalize(embeddings.numpy()), strict=True))
    means = dict(zip(paths, l2_normalize(maps.mean((2, 3)).numpy()), strict=True))
    mix = 1 / (1 + np.exp(-model.objective.weights["mix_logit"]))
    return SimpleNamespace(
        cosine=lambda a, b: vectors[a] @ vectors[b],
        score=lambda a, b: (1 - mix) * vectors[a] @ vectors[b] + mix * means[a] @ means[b],
    )


@pytest.fixture(scope="module")
def map_run(finetune, synthetic_dataset, snapshot_run, module_directory):
    """Two epochs of `MapMethod`, with a copy of the directory after the first."""
    attributes = module_directory / "attributes.csv"
    families = sorted(path.name for path in synthetic_dataset.train.glob("F*"))
    rows = [f"{name},site{index % 3},{1990 + index}" for index, name in enumerate(families)]
    attributes.write_text("\n".join(["path,site,year", *rows]))
    overrides = SHORT_RUN | {"objective.name": MapMethod.name, "tail.blocks": 2}
    options = {"recipe": "teamcnu", "attributes": attributes, "precision": "fp32"}
    options["val_triplets"] = synthetic_dataset.triplets
    directory = module_directory / "model"
    with snapshot_run(2, module_directory / "interrupted"):
        result = finetune(directory, overrides, **options)
    return SimpleNamespace(
        directory=directory,
        interrupted=module_directory / "interrupted",
        result=result,
        overrides=overrides,
        options=options,
        model={"model": directory, "precision": "fp32"},
        expected=compute_expected_scorer(directory, synthetic_dataset.val),
    )


def test_each_named_loss_is_logged_and_their_sum_is_the_loss(map_run):
    rows = read_csv(map_run.directory / "training.csv")[1:]
    assert len(rows) == 4
    for row in rows:
        terms = float(row["loss/kinship"]) + float(row["loss/site"])
        assert float(row["loss"]) == pytest.approx(terms, abs=1e-5)


def test_objective_trains_at_its_own_rate(map_run):
    # Each of Adam's first steps moves a weight by about the rate, if the gradient keeps its sign.
    mix_logit = load_file(map_run.interrupted / "checkpoint.safetensors")[
        "state/objective/mix_logit"
    ]
    assert abs(mix_logit) == pytest.approx(0.2, abs=0.01)


def test_objective_receives_numeric_attribute(map_run):
    assert set(load_model(map_run.directory).objective.weights["years"]) == set(range(1990, 2002))


def test_submit_scores_with_module(map_run, synthetic_dataset):
    pairs = synthetic_dataset.pairs
    kinbase.submit(
        track=1, faces=synthetic_dataset.val, pairs=pairs, scores="scores.csv", **map_run.model
    )
    expected_scores = [map_run.expected.score(row["p1"], row["p2"]) for row in read_csv(pairs)]
    scores = [float(row["score"]) for row in read_csv("scores.csv")]
    assert scores == pytest.approx(expected_scores, abs=1e-4)


@pytest.mark.parametrize(("track", "task"), [(1, "pairs"), (2, "triplets")])
def test_evaluation_reproduces_validation(map_run, synthetic_dataset, track, task):
    lists = {task: getattr(synthetic_dataset, task), "faces": synthetic_dataset.val}
    evaluation = kinbase.evaluate(track=track, resamples=0, **lists, **map_run.model)
    assert evaluation["auc"] == pytest.approx(map_run.result[task]["auc"], abs=2e-3)


def test_verify_scores_with_module(map_run, synthetic_dataset):
    row = read_csv(synthetic_dataset.pairs)[0]
    root = synthetic_dataset.val
    result = kinbase.verify(root / row["p1"], root / row["p2"], **map_run.model)
    assert result["score"] == pytest.approx(map_run.expected.score(row["p1"], row["p2"]), abs=1e-4)


def test_search_scores_matches_with_module(map_run, synthetic_dataset):
    probe = read_csv(synthetic_dataset.pairs)[0]["p1"]
    root = synthetic_dataset.val
    matches = kinbase.search(root / probe, root, top=3, **map_run.model)["matches"]
    expected_scores = [map_run.expected.score(probe, match["path"]) for match in matches]
    assert [match["score"] for match in matches] == pytest.approx(expected_scores, abs=1e-4)


def test_track_3_reranks_cosine_shortlist(map_run, synthetic_dataset):
    root = synthetic_dataset.val
    lists = {"probes": synthetic_dataset.probes, "gallery": synthetic_dataset.gallery}
    kinbase.submit(track=3, faces=root, scores="scores.csv", **lists, **map_run.model)
    scores = np.loadtxt("scores.csv", delimiter=",")[0]
    probe_directory = root / read_csv(lists["probes"])[0]["path"]
    probes = [path.relative_to(root).as_posix() for path in probe_directory.glob("*.jpg")]
    gallery = [row["path"] for row in read_csv(lists["gallery"])]

    def average_over_probes(score):
        return np.mean([[score(probe, path) for path in gallery] for probe in probes], 0)

    shortlist, rest = np.split(np.argsort(-average_over_probes(map_run.expected.cosine)), [5])
    expected_scores = average_over_probes(map_run.expected.score)[shortlist]
    assert scores[shortlist] == pytest.approx(expected_scores, abs=1e-4)
    assert scores[rest].max() < -1
    assert (np.diff(scores[rest]) < 1e-5).all()


def test_second_submission_reads_feature_maps_from_cache(map_run, synthetic_dataset, monkeypatch):
    arguments = {"faces": synthetic_dataset.val, "pairs": synthetic_dataset.pairs, **map_run.model}
    kinbase.submit(track=1, output="first.csv", **arguments)
    monkeypatch.delattr(CropEncoder, "load")
    kinbase.submit(track=1, output="second.csv", **arguments)
    assert Path("second.csv").read_text() == Path("first.csv").read_text()


def test_calibrate_keeps_objective_and_its_scores(map_run, synthetic_dataset):
    lists = {"faces": synthetic_dataset.val, "pairs": synthetic_dataset.pairs}
    result = kinbase.calibrate(output="calibrated", **lists, **map_run.model)
    assert result["pairs"]["auc"] == pytest.approx(map_run.result["auc"], abs=2e-3)
    assert load_model("calibrated").scorer.name == "objective"


def test_unsaved_module_and_its_optimizer_state_are_not_stored(map_run):
    checkpoint = load_file(map_run.interrupted / "checkpoint.safetensors")
    names = [*checkpoint, *load_file(map_run.directory / "objective.safetensors")]
    assert not [name for name in names if "site" in name]
    assert {name.split("/")[2] for name in names if "objective_optimizer" in name} == {"0"}


def test_model_never_imports_its_objective(map_run, synthetic_dataset, monkeypatch):
    Path("unlisted_method.py").write_text("open('was-imported', 'w')")
    monkeypatch.syspath_prepend(Path.cwd())
    model = load_model(map_run.directory)
    description = model.objective.description.model_copy(update={"name": "unlisted_method:Method"})
    with pytest.raises(PluginError, match=r"unlisted_method:Method.*KINBASE_EXTENSIONS"):
        type(model.scorer).load(model.objective._replace(description=description).to_arrays())
    assert not Path("was-imported").exists()


def test_changed_objective_code_is_reported(map_run):
    model = load_model(map_run.directory)
    arrays = model.objective.to_arrays() | {"weights/mix_logit": np.zeros(3, np.float32)}
    with pytest.raises(PluginError, match=r"`mix_logit`.*has changed"):
        type(model.scorer).load(arrays)


def test_score_outside_range_is_rejected(map_run, monkeypatch):
    monkeypatch.setattr(MapMethod, "score_pairs", lambda *_, **maps: torch.tensor([7.0]))
    scorer = load_model(map_run.directory).scorer
    [shape] = load_model(map_run.directory).objective.description.feature_map_shapes.values()
    scorer = scorer.attach_feature_maps(np.ones((2, np.prod(shape)), np.float32))
    with pytest.raises(PluginError, match="from -1 to 1; got 7"):
        scorer.two_people(np.ones((1, 64)), np.ones((1, 64)))


def test_tail_of_zero_blocks_trains_only_objective(finetune, map_run, synthetic_dataset):
    finetune("model", map_run.overrides | {"tail.blocks": 0, "epochs": 1}, **map_run.options)
    model = load_model("model")
    assert model.objective.weights["mix_logit"] != 0
    for name, array in load_model(synthetic_dataset.network).backbone.graph.weights.items():
        np.testing.assert_array_equal(model.backbone.graph.weights[name], array)


def test_feature_map_before_tail_is_rejected(finetune, map_run):
    with pytest.raises(RecipeError, match=r"`tail.blocks` to 2 or more"):
        finetune("model", map_run.overrides | {"tail.blocks": 1}, **map_run.options)


def test_feature_map_beyond_network_is_rejected(finetune, map_run, monkeypatch):
    monkeypatch.setattr(MapMethod, "needs_feature_maps", {"middle": -99})
    with pytest.raises(UnsupportedModelError, match="`middle` is block -99"):
        finetune("model", map_run.overrides, **map_run.options)


def test_missing_attributes_are_rejected(finetune, map_run):
    with pytest.raises(ArgumentError, match="path,site,year"):
        finetune("model", map_run.overrides, recipe="teamcnu")


class InvertingMethod(Objective):
    """Trains the whole network with its own optimizer, on randomly inverted images."""

    name = "test-inverting-method"
    needs_pairs = True

    def __init__(self, data, embedding_size, options):
        super().__init__()

    def forward(self, embeddings, rows):
        return F.cosine_similarity(*embeddings.chunk(2)).neg().mean()

    def augment_images(self, images):
        return images.where(torch.rand(len(images), 1, 1, 1) < 0.5, 255 - images)

    def create_optimizer(self, network_parameters):
        return torch.optim.RMSprop(network_parameters, lr=1e-4, momentum=0.5)


@pytest.fixture(scope="module")
def inverting_run(finetune, snapshot_run, module_directory):
    overrides = SHORT_RUN | {"objective.name": InvertingMethod.name}
    with snapshot_run(2, module_directory / "inverting-interrupted"):
        finetune(module_directory / "inverting", overrides, recipe="teamcnu")
    return SimpleNamespace(
        overrides=overrides,
        log=read_csv(module_directory / "inverting" / "training.csv"),
        interrupted=module_directory / "inverting-interrupted",
    )


def test_resumed_run_restores_own_optimizer_and_augmentation(finetune, inverting_run):
    shutil.copytree(inverting_run.interrupted, "resumed")
    finetune("resumed", inverting_run.overrides, recipe="teamcnu", resume=True)
    assert read_csv("resumed/training.csv") == inverting_run.log


def test_resume_with_new_parameter_is_rejected(finetune, inverting_run, monkeypatch):
    initialize = InvertingMethod.__init__

    def initialize_with_offset(objective, *arguments):
        initialize(objective, *arguments)
        objective.offset = nn.Parameter(torch.zeros(1))

    monkeypatch.setattr(InvertingMethod, "__init__", initialize_with_offset)
    shutil.copytree(inverting_run.interrupted, "resumed")
    with pytest.raises(CheckpointError, match="has no weight 'objective/offset'"):
        finetune("resumed", inverting_run.overrides, resume=True, recipe="teamcnu")


def test_augmentation_changes_first_loss(finetune, inverting_run, monkeypatch):
    monkeypatch.delattr(InvertingMethod, "augment_images")
    finetune("model", inverting_run.overrides | {"max_steps": 1}, recipe="teamcnu")
    assert float(read_csv("model/training.csv")[1]["loss"]) < float(inverting_run.log[1]["loss"])


def test_augmentation_with_tail_is_rejected(finetune):
    overrides = {"objective.name": InvertingMethod.name, "tail.blocks": 1}
    with pytest.raises(RecipeError, match="set `tail` to null"):
        finetune("model", overrides, recipe="teamcnu")


def test_plain_module_with_declaration_is_rejected(finetune):
    Path("plain_method.py").write_text("class Method:\n    def score_pairs(self): ...")
    with pytest.raises(RecipeError, match="`score_pairs`, so it must subclass"):
        finetune("model", {"objective.name": "plain_method:Method"})


def test_help_describes_each_public_member():
    members = [name for name in vars(Objective) if not name.startswith("_")]
    for name in [*members, *Objective.__annotations__]:
        member = getattr(Objective, name, None)
        assert f"{name}:" in Objective.__doc__ or (callable(member) and member.__doc__), name
