"""The real models, photos and cases, which are not part of the repository."""

import os
from pathlib import Path

import pytest

SHARED = Path(os.environ.get("ULNA_SHARED", Path(__file__).parents[3] / "shared"))

needs_shared = pytest.mark.skipif(not SHARED.is_dir(), reason=f"no shared files at {SHARED}; set ULNA_SHARED")


def shared_files(pattern):
    """Test parameters for the shared files that match, or one skipped parameter if there are none."""
    paths = sorted(SHARED.glob(pattern))
    return [pytest.param(path, id=path.stem) for path in paths] or [pytest.param(None, marks=needs_shared)]
