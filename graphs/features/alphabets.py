"""The alphabets of biological sequences, and the conversion of letters to a categorical node feature."""

import re
from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
from jaxtyping import Int

from shardgraph.graphs.features.transform import FeatureTransform

SEQUENCE_FORMAT = "sequences"
"""The value of `Records.format` for sequences. The first of `Records.structural_fields` holds the letters."""
_MIN_NUCLEOTIDE_FRACTION = 0.6
"""About a quarter of the letters of a natural protein are also common nucleotide codes."""


@dataclass(frozen=True)
class Alphabet:
    """The valid letters of one type of sequence."""

    name: str
    """The value of `data.alphabet`."""
    feature_name: str
    categories: tuple[str, ...]
    """The uppercase letters of each category. The last category has the IUPAC ambiguity codes."""

    @property
    def letters(self) -> str:
        return "".join(self.categories)

    @cached_property
    def invalid_letter_pattern(self) -> re.Pattern[str]:
        return re.compile(f"[^{self.letters}{self.letters.lower()}]")

    def encode_letters(self, text: str) -> Int[np.ndarray, " letters"]:
        """Returns the category index of each letter of `text`, all of which must be valid."""
        index_by_code = np.zeros(128, np.int64)
        for index, letters in enumerate(self.categories):
            index_by_code[list(letters.encode())] = index
        return index_by_code[np.frombuffer(text.upper().encode(), np.uint8)]


NUCLEOTIDES = Alphabet("nucleotide", "nucleotide", ("A", "C", "G", "UT", "NRYSWKMBDHV"))
AMINO_ACIDS = Alphabet("protein", "amino acid", (*"ACDEFGHIKLMNPQRSTVWYUO", "XBZJ"))
ALPHABETS = {alphabet.name: alphabet for alphabet in (NUCLEOTIDES, AMINO_ACIDS)}


def detect_alphabet(sequences: Sequence[str]) -> Alphabet:
    """Returns the alphabet of most letters of `sequences`, so that a few invalid letters do not make RNA a protein."""
    letters = re.sub("[^A-Z]", "", "".join(sequences).upper())
    nucleotide_count = sum(map(letters.count, "ACGTUN"))
    return NUCLEOTIDES if nucleotide_count >= _MIN_NUCLEOTIDE_FRACTION * len(letters) else AMINO_ACIDS


def find_alphabet(feature_names: Collection[str]) -> Alphabet | None:
    """Returns the alphabet whose feature is among the node features `feature_names`, if any."""
    return next((alphabet for alphabet in ALPHABETS.values() if alphabet.feature_name in feature_names), None)


def complete_letter_vocabulary(transform: FeatureTransform) -> FeatureTransform:
    """Returns the node `transform` with every category of its alphabet, so that a letter's index is a constant."""
    alphabet = find_alphabet(transform.categories)
    if alphabet is None:
        return transform
    vocabulary = list(range(len(alphabet.categories)))
    return replace(transform, categories=transform.categories | {alphabet.feature_name: vocabulary})
