import pytest

from shardgraph.common.errors import InputError


def make_table(header, row):
    return header + "\n" + "".join(row.format(chain="C" * length, y=length + 0.5) + "\n" for length in range(1, 21))


@pytest.mark.parametrize(
    ("header", "row"),
    [
        ("rxn_smiles,solvent_smiles,y", "{chain}.O>>{chain}O,{chain}N,{y}"),
        ("step,smiles,y", "[CH3:1]{chain}>[Pd]>[CH3:1]{chain}O |f:0.1|,{chain}N,{y}"),
        ("reaction,y", "{chain}.O>>{chain}O,{y}"),
    ],
)
def test_reaction_column_is_named(load_text, header, row):
    with pytest.raises(InputError, match=f"'{header.split(',')[0]}' holds reaction SMILES.*--data.smiles_column"):
        load_text(make_table(header, row), targets=["y"])


@pytest.mark.parametrize("options", [{"smiles_column": "solvent_smiles"}, {"version": 1}])
def test_reaction_column_is_ignored_on_request_and_in_version_1(load_text, options):
    content = make_table("rxn_smiles,solvent_smiles,y", "{chain}.O>>{chain}O,{chain}N,{y}")
    assert load_text(content, targets=["y"], **options).schema.smiles_column == "solvent_smiles"


def test_dative_bonds_and_other_text_are_not_reactions(load_text):
    content = make_table("smiles,path,y", "{chain}N->[Pt](Cl)(Cl)<-N.N->[Cu],lab>shelf>{chain},{y}")
    assert not load_text(content, targets=["y"]).rejected
