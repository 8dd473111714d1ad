"""The names that people give to columns and to splits."""

import re
import unicodedata
from collections.abc import Iterable

_TEXTS = (
    "sentence sentences review reviews content body message messages comment comments tweet tweets question "
    "description input utterance document phrase query feedback post ticket headline abstract article texte texto "
    "testo tekst"
)
_LABELS = (
    "class classes classification category categories target sentiment intent topic tag polarity emotion y gold "
    "kategorie catégorie categoria categoría etiqueta étiquette klasse classe"
)
# A name in the first set is preferred to any in the second.
TEXT_NAMES = ({"text", "texts"}, set(_TEXTS.split()))
LABEL_NAMES = ({"label", "labels"}, set(_LABELS.split()))
SPLIT_NAMES = {"train": ("train",), "dev": ("dev", "validation", "valid", "val"), "test": ("test",)}
_SPLIT_OF = {name: split for split, names in SPLIT_NAMES.items() for name in names}


def name_key(name: str) -> str:
    """`Review Text`, `review_text` and `reviewText` are one name. So are `text` and its repeat `text (2)`."""
    name = re.sub(r" \(\d+\)$", "", unicodedata.normalize("NFKC", name[:200]))
    return " ".join(re.findall(r"[^\W_]+", re.sub(r"(?<=[a-z])(?=[A-Z])", " ", name).casefold())) or name


def known_names(wanted: Iterable[str]) -> set[str]:
    return set(map(name_key, wanted)).union(*TEXT_NAMES, *LABEL_NAMES)


def split_of(name: str) -> str | None:
    """The split that a name such as `Validation` or `training` means, if any."""
    return _SPLIT_OF.get(name.strip().lower().removesuffix("ing"))
