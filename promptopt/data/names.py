"""The column names that people give to texts, labels and references."""

import re
import unicodedata
from collections.abc import Iterable

# Each has ranks: a name of the first beats any of the second.
TEXT_NAMES = (
    frozenset({"text", "texts"}),
    frozenset(
        re.findall(
            r"\w+",
            "sentence sentences review reviews content body message messages comment comments tweet tweets "
            "question description input utterance document phrase query feedback post ticket headline "
            "abstract article texte texto testo tekst",
        )
    ),
)
LABEL_NAMES = (
    frozenset({"label", "labels"}),
    frozenset(
        re.findall(
            r"\w+",
            "class classes classification category categories target sentiment intent topic tag polarity "
            "emotion y gold kategorie catégorie categoria categoría etiqueta étiquette klasse classe",
        )
    ),
)
REFERENCE_NAMES = (
    frozenset({"reference", "references"}),
    frozenset(re.findall(r"\w+", "answer answers output rewrite summary translation response completion expected")),
    frozenset({"target", "label", "gold"}),
)


def name_key(name: str) -> str:
    """`Review Text`, `review_text` and `reviewText` are one name. So are `text` and its repeat `text (2)`."""
    name = re.sub(r" \(\d+\)$", "", unicodedata.normalize("NFKC", name[:200]))
    return " ".join(re.findall(r"[^\W_]+", re.sub(r"(?<=[a-z])(?=[A-Z])", " ", name).casefold())) or name


def known_names(wanted: Iterable[str]) -> frozenset[str]:
    return frozenset(map(name_key, wanted)).union(*TEXT_NAMES, *LABEL_NAMES)
