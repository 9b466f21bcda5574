"""Keeps names from models, label files and folders from acting on whatever shows them."""


def inert(text: str) -> str:
    """Spells out control characters, such as a terminal's escapes, line breaks and changes of direction."""
    return "".join(letter if letter.isprintable() else repr(letter)[1:-1] for letter in text)
