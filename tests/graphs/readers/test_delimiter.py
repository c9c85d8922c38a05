import pytest

from shardgraph.graphs.readers.shared.delimiter import detect_delimiter


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("smiles,y\nCCO,1.5", ","),
        ("smiles, y\nCCO, 1.5", ","),
        ("smiles;dose, mg, daily\nCCO;1,5", ";"),
        ("smiles\tdose, mg\nCCO\t1,5", "\t"),
        ("smiles,y,mean;sd\nCCO,1,2;3", ","),
        ("smiles,y,a|b\nCCO,1,c|d", ","),
        ('smiles,"a;b;c"\nCCO,"1;2;3"', ","),
        ("smiles,y,note\nCCO,1\nCCN,a;b;c;d", ","),
        ("smiles,a|b\nCCO,c|d", ","),
        ("smiles,\ty\nCCO,\t1.5", ","),
        ("smiles;a,b\nCCO;1,5", ";"),
        ("0,5;1,5", ";"),
        ("0,1,2", ","),
        ("smiles\nCCO", None),
    ],
)
@pytest.mark.parametrize("has_header", [False, True])
def test_delimiter_is_detected(text, expected, has_header):
    assert detect_delimiter(text.splitlines(keepends=True), has_header=has_header) == expected


def test_title_does_not_determine_delimiter():
    assert detect_delimiter(["Doses, measured, 2024\n", "drug;dose\n", "CCO;1,5\n", "CCN;2,5\n"]) == ";"
