"""The MXNet engine without MXNet installed."""

import sys

from kinbase.backends.mxnet_runtime import import_mxnet
from kinbase.errors import DependencyError


def test_mxnet_engine_names_install_command(cli, synthetic_dataset, monkeypatch):
    monkeypatch.setitem(sys.modules, "mxnet", None)
    import_mxnet.cache_clear()
    command = ("embed", synthetic_dataset.val, "-o", "output.npz", "--engine", "mxnet")
    message = cli.expect_error(DependencyError, *command, "--model", synthetic_dataset.network)
    assert "mxnet==1.9.1" in message
