"""Fixtures for every folder. RONDO_BUILD_DIR names the build folder."""

import os
from pathlib import Path

import pytest


@pytest.fixture(scope="session")
def build_dir():
    root = Path(__file__).resolve().parents[1]
    return (root / os.environ.get("RONDO_BUILD_DIR", "build")).resolve()
