"""Hands the requirements in settings.ini to setuptools."""

from configparser import ConfigParser
from pathlib import Path

from setuptools import setup

settings = ConfigParser(default_section="none")
settings.read(Path(__file__).with_name("settings.ini"))
setup(
    install_requires=settings["DEFAULT"]["requirements"].split(),
    extras_require={name: value.split() for name, value in settings["extras"].items()},
)
