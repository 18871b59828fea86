"""Importing and running kinbase has no side effects: no sockets, telemetry or needless imports."""

import os
import subprocess
import sys
from pathlib import Path

SEARCH_WITH_SOCKET_AUDIT = """
import sys
socket_events = []
sys.addaudithook(lambda event, _: event.startswith("socket.") and socket_events.append(event))
import kinbase
faces, model = sys.argv[1:]
for engine in ("openvino", "torch"):
    kinbase.search(faces + "/F0021/MID1", faces, model=model, engine=engine, sheet="sheet.html")
print(socket_events, [name for name in sys.modules if "openvino_telemetry" in name])
"""
RUN_CLI_WITHOUT_LIBGL = """
import sys
class MissingLibraryFinder:
    def find_spec(self, name, *_):
        if name == "cv2":
            raise ImportError("libGL.so.1: cannot open shared object file: No such file")
sys.meta_path.insert(0, MissingLibraryFinder())
from kinbase.cli import main
main()
"""
CALL_OPENVINO_CONVERTER = """
import sys, types
from kinbase.backends.openvino_runtime import cpu_supports_bf16
cpu_supports_bf16()
sys.modules["openvino.tools.ovc"] = types.SimpleNamespace(convert_model=lambda: "converted")
from openvino import convert_model
print(convert_model())
"""
ONNX_RUNTIME_STUB = """
import os
from unittest.mock import Mock as SessionOptions
print("import", os.environ.get("ORT_DISABLE_TELEMETRY"))
def disable_telemetry_events(): print("disabled")
def InferenceSession(*_): print("session")
"""
OPEN_ONNX_RUNTIME_SESSION = """
import os, sys
del os.environ["ORT_DISABLE_TELEMETRY"]
from kinbase.graph.onnx_runtime import open_session
open_session(sys.argv[1])
"""
USER_HOME = Path("user")


def run_python(code, *arguments):
    USER_HOME.mkdir()
    environment = {**os.environ, "HOME": str(USER_HOME.absolute())}
    environment.pop("CI", None)  # it would disable OpenVINO's telemetry
    command = [sys.executable, "-c", code, *arguments]
    return subprocess.run(command, env=environment, capture_output=True, text=True)


def test_search_opens_no_socket_and_loads_no_telemetry(synthetic_dataset):
    process = run_python(
        SEARCH_WITH_SOCKET_AUDIT, synthetic_dataset.val, synthetic_dataset.model_directory
    )
    assert process.stdout == "[] []\n", process.stderr
    assert not list(USER_HOME.iterdir())


def test_package_import_loads_no_heavy_library():
    process = run_python("import kinbase, sys; print({'numpy', 'torch', 'click'} & {*sys.modules})")
    assert process.stdout == "set()\n", process.stderr


def test_cli_import_loads_no_heavy_library():
    process = run_python("import kinbase.cli, sys; print({'numpy', 'pydantic'} & {*sys.modules})")
    assert process.stdout == "set()\n", process.stderr


def test_package_import_writes_no_file():
    assert run_python("import kinbase").returncode == 0
    assert list(Path().rglob("*")) == [USER_HOME]


def test_missing_libgl_error_names_packages_to_install(synthetic_dataset):
    process = run_python(RUN_CLI_WITHOUT_LIBGL, "align", synthetic_dataset.val, "out")
    assert "apt-get install libgl1" in process.stderr
    assert "Traceback" not in process.stderr


def test_openvino_converter_remains_available_to_caller():
    process = run_python(CALL_OPENVINO_CONVERTER)
    assert process.stdout == "converted\n", process.stderr


def test_onnx_runtime_telemetry_is_disabled_before_import_and_session(synthetic_dataset):
    Path("onnxruntime.py").write_text(ONNX_RUNTIME_STUB)
    process = run_python(OPEN_ONNX_RUNTIME_SESSION, synthetic_dataset.network)
    assert process.stdout.split() == ["import", "1", "disabled", "session"], process.stderr
