"""Package layout. Everything else is in pyproject.toml."""

from setuptools import find_packages, setup

setup(
    packages=[*find_packages(include=["kinbase", "kinbase.*"]), "kinbase.configs"],
    package_dir={"kinbase": "kinbase", "kinbase.configs": "configs"},
    package_data={"": ["py.typed", "*.yaml", "experiments/*.yaml", "*.html", "static/*"]},
)
