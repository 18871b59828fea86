"""The schema of `model.json`. A field's alias, where it has one, is its stored key."""

from typing import Annotated, Any

from pydantic import BaseModel, ConfigDict, Field

from kinbase.calibration.thresholds import ThresholdCriterion, Thresholds
from kinbase.data.trials.lists import Task
from kinbase.graph.preprocessing import Preprocessing
from kinbase.graph.quantization import ActivationRanges
from kinbase.models.disclosure import Disclosure, Selection, list_choices, list_shortfalls


class _StoredRecord(BaseModel):
    """Is constructed by field name or by alias, and serialised by alias."""

    model_config = ConfigDict(validate_by_name=True, serialize_by_alias=True)


class ErrorRates(_StoredRecord):
    """The false and true positive rates measured on `row_count` rows."""

    row_count: Annotated[int, Field(alias="rows")]
    fpr: float
    tpr: float


class TaskCalibration(ErrorRates):
    """The thresholds for one task, and their metrics on the list that they were fitted on.

    Attributes:
        thresholds: The fitted thresholds.
        criterion: The criterion that selected them.
        list_hash: The fingerprint of the list.
        families: The families in the list.
        auc: The area under the ROC curve.
        accuracy: The accuracy at `thresholds`.
        rates_by_type: The rates of each relation type that has its own threshold. The key ""
            has those of all rows, scored and classified without their types.
        same_person_threshold: The untyped score above which two faces probably show one person.
    """

    thresholds: Thresholds
    criterion: Annotated[ThresholdCriterion, Field(alias="rule")]
    list_hash: str
    families: list[str]
    auc: float
    accuracy: float
    rates_by_type: Annotated[dict[str, ErrorRates], Field(alias="rates")] = {}
    same_person_threshold: Annotated[float | None, Field(alias="one_person")] = None


class EpochRecord(_StoredRecord):
    """One row of the training history.

    Attributes:
        epoch: The epoch number; 0 is the model before training.
        loss: The mean training loss, or None for epoch 0 and for a closed-form fit.
        auc: The validation AUC.
        seconds: The cumulative training time.
    """

    epoch: int
    loss: float | None
    auc: float
    seconds: float


class InterpolationWeights(_StoredRecord):
    """How much of the training result a model keeps. Two zeros mean the initial model.

    Attributes:
        network: The interpolation factor between the initial (0) and the trained (1) weights.
        pooled_features: The fraction of the recipe's weight for the pooled features.
    """

    network: float
    pooled_features: Annotated[float, Field(alias="traits")]


class EnsembleMember(_StoredRecord):
    """One network of an ensemble, with the key under which its embeddings are cached."""

    name: str
    cache_key: Annotated[str, Field(alias="identity")]
    embedding_size: Annotated[int, Field(alias="size")]


class ModelMetadata(_StoredRecord):
    """Everything that `model.json` records about the files in its directory.

    Attributes:
        file_hashes: The SHA-256 of each file of the model, by file name.
        scorer_name: The plugin name of the scorer.
        preprocessing: The input that the network expects.
        int8_ranges: The activation ranges for 8-bit inference, if they were measured.
        calibration: The thresholds for each calibrated task.
        pooled_calibration: The same for scores of embeddings that are pooled by identity.
        members: The networks of an ensemble; empty for a single network.
        training_families: The names of the families that the model was trained on.
        interpolation_weights: The result of model selection, for a fine-tuned model.
        recipe: The recipe of a fine-tuned model.
        history: The training history of a fine-tuned model.
        provenance: The source model, the compute settings and the library versions.
        disclosure: What reports must disclose. Earlier releases lack it: use `get_disclosure`.
    """

    file_hashes: dict[str, str] = {}
    scorer_name: Annotated[str, Field(alias="scorer")] = "cosine"
    preprocessing: Preprocessing
    int8_ranges: ActivationRanges | None = None
    calibration: dict[Task, TaskCalibration] = {}
    pooled_calibration: Annotated[dict[Task, TaskCalibration], Field(alias="pooled")] = {}
    members: list[EnsembleMember] = []
    training_families: list[str] = []
    interpolation_weights: Annotated[InterpolationWeights | None, Field(alias="kept")] = None
    recipe: dict[str, Any] | None = None
    history: list[EpochRecord] = []
    provenance: dict[str, Any] = {}
    disclosure: Annotated[Disclosure | None, Field(exclude_if=lambda value: value is None)] = None

    @property
    def member_sizes(self) -> list[int]:
        """The embedding size of each ensemble member."""
        return [member.embedding_size for member in self.members]

    def get_disclosure(self) -> Disclosure:
        """Return the stored disclosure, or as much of one as an earlier release recorded."""
        if self.disclosure:
            return self.disclosure
        if not self.history:  # an ensemble did not record how its members were selected
            is_trained = bool(self.training_families)
            return Disclosure(selections=[Selection(choices=["weights"])] if is_trained else [])
        calibration = self.calibration.get("pairs")
        if calibration is None or "calibrated_with" in self.provenance:
            return self.describe_training(None, [], None)
        return self.describe_training(calibration.list_hash, calibration.families, calibration.auc)

    def describe_training(
        self, list_hash: str | None, families: list[str], selected_auc: float | None
    ) -> Disclosure:
        """Return the disclosure of the training run that `recipe` and `history` describe.

        Args:
            list_hash: The fingerprint of its validation pairs, or None if that is unknown.
            families: The families of those pairs.
            selected_auc: The AUC of the selected model on them, or None if that is unknown.
        """
        recipe = self.recipe or {}
        weights = self.interpolation_weights or InterpolationWeights(network=1, pooled_features=1)
        choices = list_choices(recipe, len(self.history) - 1, weights.network, self.scorer_name)
        selection = Selection(choices=choices, list_hash=list_hash, families=families)
        return Disclosure(
            shortfalls=list_shortfalls(
                recipe, weights.network, weights.pooled_features, self.scorer_name
            ),
            selections=[selection] if choices else [],
            selected_auc=selected_auc,
        )
