"""An album of eight people with two photos each, whom `people.csv` names "Person 0" to 7."""

import shutil
from pathlib import Path

import numpy as np
import pytest
import requests
from helpers import read_csv, write_csv
from PIL import Image

import kinbase


@pytest.fixture(scope="session")
def grouped_album(synthetic_dataset, tmp_path_factory):
    root = tmp_path_factory.mktemp("grouped_album")
    (root / "album").mkdir()
    for person_index, directory in enumerate(sorted(synthetic_dataset.val.glob("F002[12]/MID*"))):
        face = np.array(Image.open(min(directory.iterdir())))
        for shot in range(2):
            Image.fromarray(np.roll(face, shot, 0)).save(root / f"album/{person_index}-{shot}.png")
    options = {"model": synthetic_dataset.model_directory, "output": root / "out", "cache": False}
    kinbase.group(root / "album", **options)
    table = root / "out/people.csv"
    write_csv(table, [{**row, "person": f"Person {row['path'][0]}"} for row in read_csv(table)])
    kinbase.group(root / "album", **options)
    return root


@pytest.fixture
def run_group(grouped_album, synthetic_dataset):
    """Copy the album and its output `out` here, and return a function that groups them again."""
    shutil.copytree(grouped_album, ".", dirs_exist_ok=True)
    return lambda: kinbase.group("album", model=synthetic_dataset.model_directory, output="out")


class ReviewClient:
    """Calls a server as its page does. Faces are named by their photo, such as "0-1"."""

    def __init__(self, server):
        self.server = server
        self.url = server.url
        self.http = requests.Session()
        self.http.trust_env = False

    def get(self, path, **query):
        response = self.http.get(self.url + path, params=query)
        assert response.ok, response.text
        return response.json()

    def post(self, path, expected_status=200, **body):
        response = self.http.post(self.url + path, json=body)
        assert response.status_code == expected_status, response.text
        return response.json()

    def get_faces(self):
        """Return each face's ID and person."""
        names = ["", *(name for name, _, _ in self.get("album")["people"])]
        return {
            Path(face["path"]).stem: (face["id"], name)
            for name in names
            for face in self.get("person", name=name)["faces"]
        }

    def get_assignments(self):
        return {photo: name for photo, (_, name) in self.get_faces().items()}

    def rename(self, person, text, is_listed=False, **options):
        name = {"text": text, "is_listed": is_listed}
        return self.post("rename", person=person, name=name, **options)

    def move(self, photo, text, path="move", **options):
        face_id, source = self.get_faces()[photo]
        target = {"text": text, "is_listed": False} if text else None
        return self.post(path, face_ids=[face_id], source=source, target=target, **options)


@pytest.fixture
def start_review(run_group):
    servers = []

    def start():
        servers.append(kinbase.review("out"))
        return ReviewClient(servers[-1])

    yield start
    for server in servers:
        server.close()


@pytest.fixture
def client(start_review):
    return start_review()
