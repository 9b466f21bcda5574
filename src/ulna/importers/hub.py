"""Fetches `hf://owner/repo/file` from Hugging Face, through its client and into its cache."""

from __future__ import annotations

from pathlib import Path, PurePosixPath

from ulna.errors import ModelError, UnsupportedError
from ulna.importers.files import ModelFile


def download(address: str) -> ModelFile:
    """`repo@revision` picks a branch, a tag or a commit. External data is fetched when the importer asks for it."""
    parts = address.removeprefix("hf://").split("/")
    if len(parts) < 3 or not all(parts) or ".." in parts:
        raise ModelError(f"{address} must have the form hf://owner/repo/file")
    owner, (repo, _, revision), file = parts[0], parts[1].partition("@"), PurePosixPath(*parts[2:])

    def fetch(name: str) -> Path:
        return _download(f"{owner}/{repo}", str(file.parent / name), revision or None)

    return ModelFile(fetch(file.name).read_bytes(), address, fetch=fetch)


def _download(repo: str, file: str, revision: str | None) -> Path:
    try:
        from huggingface_hub import hf_hub_download
    except ImportError:
        raise UnsupportedError("hf:// addresses need huggingface_hub; install it, or Ulna's `hub` extra") from None
    try:
        return Path(hf_hub_download(repo, file, revision=revision))
    except Exception as error:  # The client's errors and those of its HTTP library share no other base.
        raise ModelError(f"cannot download {file} from {repo}: {error}") from None
