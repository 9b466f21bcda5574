import re

import pytest

from tests.support.demo import ROOT


@pytest.mark.parametrize("page", ["README.md", "docs/vision.md"])
def test_the_picture_examples_run(page, tmp_path, monkeypatch):
    (tmp_path / "examples").symlink_to(ROOT / "examples")
    monkeypatch.chdir(tmp_path)
    exec("\n".join(re.findall(r"```python\n(.*?)```", (ROOT / page).read_text(encoding="utf-8"), re.S)), {})
    assert (tmp_path / "found.png").stat().st_size
