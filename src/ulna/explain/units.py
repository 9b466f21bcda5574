"""Quantities as a person reads them."""

from collections.abc import Sequence

from ulna.ir.types import TensorType


def with_prefix(count: float) -> str:
    """Such as "1.23 G"."""
    for prefix in ("", "k", "M", "G", "T"):
        if count < 999.5 or prefix == "T":
            break
        count /= 1000
    return f"{count:.3g} {prefix}".rstrip()


def in_bytes(count: float) -> str:
    return f"{count:.0f} bytes" if count < 999.5 else f"{with_prefix(count)}B"


def duration(seconds: float) -> str:
    if seconds >= 0.9995:
        return f"{seconds:.2f} s"
    return f"{seconds * 1e3:.3g} ms" if seconds >= 1e-4 else f"{seconds * 1e6:.3g} us"


def shortened(text: str, length: int) -> str:
    """Cuts out the middle, since the names in a model tend to differ at either end."""
    head = (length - 3) // 4
    return text if len(text) <= length else f"{text[:head]}...{text[head + 3 - length :]}"


def names_text(names: Sequence[str], length: int) -> str:
    first, *others = names or [""]
    return shortened(first, length) + (f" and {len(others)} more" if others else "")


def type_text(kind: TensorType) -> str:
    """Without the quantization."""
    return f"{kind.dtype}[{', '.join(map(str, kind.shape))}]"
