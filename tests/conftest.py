import os
from pathlib import Path

# The tests keep their compiled code apart from the user's, and between test runs, which makes later ones quick.
os.environ.setdefault("ULNA_CACHE", str(Path(__file__).parents[1] / ".pytest_cache" / "ulna"))
os.environ["ORT_DISABLE_TELEMETRY"] = "1"
os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")
