"""Maps the top-level directories, with their subpackages, into the namespace package `composer_fx`."""

from setuptools import find_packages, setup

ROOTS = ("fx", "algorithms", "configs", "integrations", "cli")
packages = find_packages(include=[*ROOTS, *(f"{root}.*" for root in ROOTS)])
setup(packages=[f"composer_fx.{package}" for package in packages])
