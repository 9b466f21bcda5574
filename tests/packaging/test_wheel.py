import subprocess
import sys
import zipfile

import ulna
from tests.support.demo import ROOT


def test_the_wheel_holds_the_whole_package_and_nothing_else(tmp_path):
    subprocess.run([sys.executable, "-m", "hatchling", "build", "-t", "wheel", "-d", tmp_path], cwd=ROOT, check=True)
    with zipfile.ZipFile(next(tmp_path.glob("*.whl"))) as wheel:
        about = f"ulna-{ulna.__version__}.dist-info/"
        packed = {name for name in wheel.namelist() if not name.startswith(about)}
        assert "ulna = ulna.cli:main" in wheel.read(about + "entry_points.txt").decode()
        assert about + "licenses/LICENSE" in wheel.namelist()
    sources = [path for path in (ROOT / "src").rglob("*") if path.is_file() and "__pycache__" not in path.parts]
    assert packed == {path.relative_to(ROOT / "src").as_posix() for path in sources}
    assert "ulna/py.typed" in packed
