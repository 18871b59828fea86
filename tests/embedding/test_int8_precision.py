"""Embedding with a network that is quantised to int8."""

import numpy as np
from helpers import l2_normalize

import kinbase
from kinbase.errors import NotCalibratedError

INT8_OPTIONS = ("--precision", "int8")


def test_int8_requires_calibration(cli, synthetic_dataset, sface):
    command = ("embed", synthetic_dataset.val, "--model", sface, *INT8_OPTIONS, "-o", "int8.npz")
    assert "calibrate --precision int8" in cli.expect_error(NotCalibratedError, *command)


def test_calibrated_int8_embeddings_are_close_to_fp32(cli, synthetic_dataset, sface):
    faces = synthetic_dataset.val
    lists = ("--faces", faces, "--pairs", synthetic_dataset.pairs)
    cli.get_json("calibrate", "--model", sface, *lists, *INT8_OPTIONS, "-o", "model")
    cli.get_json("embed", faces, "--model", "model", *INT8_OPTIONS, "--no-cache", "-o", "int8.npz")

    int8_embeddings = l2_normalize(np.load("int8.npz")["embeddings"])
    fp32_embeddings = l2_normalize(kinbase.embed(faces, model="model", precision="fp32").embeddings)
    mean_similarity = (int8_embeddings * fp32_embeddings).sum(axis=1).mean()
    assert 0.97 < mean_similarity < 0.9999  # the upper bound shows that int8 was used
