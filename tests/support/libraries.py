"""Imports a library that a user's machine may lack, and that CI must have."""

import importlib
import os

import pytest


def needed(name):
    return importlib.import_module(name) if os.environ.get("CI") else pytest.importorskip(name)
