"""The order of tasks, and their isolation when they are spread over several devices."""

import os
from dataclasses import dataclass
from pathlib import Path

from kinbase.alignment.settings import Settings
from kinbase.experiments.runner import ExperimentTask, run_tasks


def test_crash_on_one_device_fails_only_its_task_and_the_dependents(monkeypatch):
    @dataclass(frozen=True, kw_only=True, eq=False)
    class RecordingTask(ExperimentTask):  # a local class is pickled by value
        def run(self, settings):
            if self.description == "crash":
                os._exit(1)
            Path(self.description).touch()
            return settings.device, [Path(task.description).exists() for task in self.dependencies]

    devices = ["cuda:0", "cuda:1"]
    monkeypatch.setattr("kinbase.experiments.runner.list_devices", lambda _: devices)
    crash = RecordingTask(description="crash")
    training = RecordingTask(description="training")
    orphan = RecordingTask(description="orphan", dependencies=[crash])
    scoring = RecordingTask(description="scoring", dependencies=[training])
    results = run_tasks([orphan, scoring], Settings(), keep_going=True)
    assert isinstance(results[crash], Exception)
    assert results[orphan] is results[crash]
    assert results[training][0] in devices
    assert results[scoring][1] == [True]
