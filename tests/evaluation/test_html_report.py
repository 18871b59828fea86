"""The HTML report and the plots."""

import shutil
from html.parser import HTMLParser
from pathlib import Path
from types import SimpleNamespace

import pytest

import kinbase


class ParsedPage(HTMLParser):
    """The text of an HTML file, its tag names, and the URLs that it refers to."""

    def __init__(self, path):
        super().__init__()
        self.text = Path(path).read_text("utf-8")
        self.tag_names = set()
        self.urls = []
        self.feed(self.text)

    def handle_starttag(self, tag, attributes):
        self.tag_names.add(tag)
        self.urls += [value for name, value in attributes if name in ("src", "href")]

    def count_images(self, image_format):
        return sum(url.startswith(f"data:image/{image_format};") for url in self.urls)


@pytest.fixture(scope="module")
def report(synthetic_dataset, tmp_path_factory):
    """The report and plots of a model whose name has HTML and Matplotlib markup."""
    directory = tmp_path_factory.mktemp("report")
    shutil.copy(synthetic_dataset.network, directory / r"_<script>$\x$.onnx")
    result = kinbase.evaluate(
        track=1,
        model=directory / r"_<script>$\x$.onnx",
        faces=synthetic_dataset.val,
        pairs=synthetic_dataset.pairs,
        report=directory / "report.html",
        plots=directory / "plots",
        plot_format="pdf",
        resamples=50,
        cache=False,
    )
    page = ParsedPage(directory / "report.html")
    return SimpleNamespace(result=result, page=page, plot_directory=directory / "plots")


def test_report_embeds_its_plots_and_nothing_else(report):
    assert report.page.count_images("png") == len(report.page.urls) == 3


def test_plots_follow_the_first_table(report):
    _, after_first_table, *_ = report.page.text.split("<table>")
    assert after_first_table.count("<img") == 3


def test_report_escapes_model_name(report):
    assert "script" not in report.page.tag_names


def test_report_shows_auc(report):
    assert f"{report.result['auc']:.4f}" in report.page.text


def test_plots_are_written_in_requested_format(report):
    assert (report.plot_directory / "roc.pdf").read_bytes().startswith(b"%PDF")


def test_worst_option_shows_faces_of_both_error_types(cli, synthetic_dataset, pair_options):
    model = ("--model", synthetic_dataset.network, "--faces", synthetic_dataset.val)
    cli.get_json("evaluate", *pair_options, *model, "--report", "report.html", "--worst", 3)
    assert ParsedPage("report.html").count_images("jpeg") == 2 * 3 * 2  # types, pairs, faces


@pytest.fixture(scope="module")
def retrieval_page(synthetic_dataset, tmp_path_factory):
    path = tmp_path_factory.mktemp("retrieval_report") / "report.html"
    kinbase.evaluate(
        track=3,
        model=synthetic_dataset.model_directory,
        faces=synthetic_dataset.val,
        probes=synthetic_dataset.probes,
        gallery=synthetic_dataset.gallery,
        report=path,
        worst=1,
        cache=False,
    )
    return ParsedPage(path)


def test_retrieval_report_has_cmc_curve(retrieval_page):
    assert "CMC" in retrieval_page.text


def test_retrieval_report_shows_probe_with_its_false_match(retrieval_page):
    assert retrieval_page.count_images("jpeg") == 2
