"""Finds the lines of a text file that are nearest in meaning to a query.

    pip install huggingface_hub "tokenizers>=1"
    python examples/sentence_search.py "my laptop will not start" [FILE]

Without a file, it searches a few sentences of its own.
"""

import argparse
from pathlib import Path

import numpy as np
from tokenizers import Tokenizer

import ulna

REPOSITORY = "Xenova/all-MiniLM-L6-v2"
SENTENCES = [
    "Hold the power button for ten seconds if the computer does not turn on.",
    "Refunds reach your account within five working days.",
    "Knead the dough until it is smooth, then let it rise for an hour.",
    "The night train to Vienna leaves from platform four.",
    "You can choose a new password on the sign-in page.",
    "Water the seedlings in the morning, before the sun is high.",
]


def embed(model, tokenizer, sentence):
    """The mean of the tokens' vectors, at unit length. One compiled model serves every length, so nothing is padded."""
    ids = np.array([tokenizer.encode(sentence, padding=None).ids], np.int64)
    feed = {"input_ids": ids, "attention_mask": np.ones_like(ids), "token_type_ids": np.zeros_like(ids)}
    mean = model.run(feed)["last_hidden_state"][0].mean(0)
    return mean / np.linalg.norm(mean)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("query")
    parser.add_argument("file", nargs="?", type=Path, help="UTF-8 text with one sentence on each line")
    parser.add_argument("--top", type=int, default=3, help="how many lines to show")
    arguments = parser.parse_args()
    try:
        lines = arguments.file.read_text("utf-8-sig").splitlines() if arguments.file else SENTENCES
        model = ulna.load(f"hf://{REPOSITORY}/onnx/model_quantized.onnx")
    except (OSError, UnicodeDecodeError, ulna.UlnaError) as error:
        parser.error(str(error))
    tokenizer = Tokenizer.from_pretrained(REPOSITORY).compile()
    query = embed(model, tokenizer, arguments.query)
    scored = [(float(embed(model, tokenizer, line) @ query), line) for line in lines if line.strip()]
    for score, line in sorted(scored, reverse=True)[: arguments.top]:
        print(f"{score:5.2f}  {line}")


if __name__ == "__main__":
    main()
