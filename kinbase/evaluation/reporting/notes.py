"""The notes that accompany a result's tables, without repetition."""

from kinbase.evaluation.reporting.formatting import ResultSection, get_methods
from kinbase.evaluation.reporting.marks import explain_marks


def collect_notes(result: ResultSection) -> list[str]:
    """Return each distinct note once. A note that applies to only some systems names them."""
    systems = result.get("models", [result])
    is_single_system = len(systems) == 1
    systems_by_note: dict[str, list[ResultSection]] = {}
    for system in systems:
        for note in (*_describe_run(system, is_single_system), *system["notes"]):
            systems_by_note.setdefault(note, []).append(system)

    notes = []
    for note, affected_systems in systems_by_note.items():
        if len(affected_systems) == len(systems):
            notes.append(note)
        else:
            labels = dict.fromkeys(system["name"] for system in affected_systems)
            notes.append(f"{note} ({', '.join(labels)})")
    if len(get_methods(result)) > 1:
        notes.append(f"Paired differences are from {result['baseline']}.")
    if any(method.get("seeds", 1) > 1 for method in get_methods(result)):
        notes.append("± is the sample standard deviation between the entries that share a name.")
    return notes + explain_marks(systems)


def _describe_run(system: ResultSection, include_threshold_value: bool) -> list[str]:
    """Return sentences for the result keys that no table shows."""
    notes = [f"The rows are of {system['families']:,} families."]
    if "label_column" in system:
        notes.append(f"Ground truth column: {system['label_column']}.")
    if "prediction_column" in system:
        notes.append(f"Prediction column: {system['prediction_column']}.")
    if "threshold_source" in system:
        threshold = system["threshold"]
        value = f" {threshold:.4f}" if include_threshold_value and threshold is not None else ""
        notes.append(f"Threshold{value}: {system['threshold_source']}.")
    if (accuracy := system.get("fold_accuracy")) and accuracy["std"] is not None:
        notes.append(
            f"Accuracy over folds: {accuracy['mean']:.4f} ± {accuracy['std']:.4f} (sample standard "
            "deviation)."
        )
    if system.get("missed_faces"):
        notes.append(
            f"{system['missed_faces']:,} missed faces gave {system['rows_without_face']:,} rows "
            "the lowest score."
        )
    if system.get("skipped_members"):
        notes.append(f"{system['skipped_members']:,} members without images were skipped.")
    if system.get("without_same_photo", {}).get("rows") == system["rows"]:
        notes.append("There are no same-photo rows.")
    return notes
