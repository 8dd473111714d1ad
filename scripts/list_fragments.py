"""Write promptopt/prompts/fragments.txt: the tokens of GPT-2 that look like words, but are not in a dictionary.

    python scripts/list_fragments.py /usr/share/dict/american-english

That file is in Debian's `wamerican`. Another list changes what a search samples, so it outdates the measured figures.
"""

import argparse
import re
import textwrap
from pathlib import Path

from transformers import AutoTokenizer

from promptopt.prompts.words import is_plain_word

TARGET = Path(__file__).parents[1] / "promptopt" / "prompts" / "fragments.txt"
HEADER = """\
# The tokens of GPT-2 that look like words, but are not in Kevin Atkinson's SCOWL (Debian's wamerican 2020.12.07).
# Written by scripts/list_fragments.py.
"""
# Shorter entries with a capital are mostly symbols and abbreviations, as are those without a vowel.
SHORTEST_NAME = 4


def is_listed(word: str, dictionary: set[str]) -> bool:
    forms = {word.lower(), word, word.title()} if len(word) >= SHORTEST_NAME else {word.lower()}
    return bool(forms & dictionary and re.search("[aeiouy]", word.lower()))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("dictionary", type=Path, help="a file with one word a line")
    dictionary = set(parser.parse_args().dictionary.read_text(encoding="utf-8").split())
    tokenizer = AutoTokenizer.from_pretrained("distilbert/distilgpt2").backend_tokenizer
    pieces = tokenizer.decode_batch([[i] for i in range(tokenizer.get_vocab_size())])
    fragments = sorted(piece[1:] for piece in pieces if is_plain_word(piece) and not is_listed(piece[1:], dictionary))
    TARGET.write_text(HEADER + textwrap.fill(" ".join(fragments), 120) + "\n", encoding="utf-8")


if __name__ == "__main__":
    main()
