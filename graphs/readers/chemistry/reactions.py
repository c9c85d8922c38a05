"""Detects reaction SMILES in a table. A model of another column would silently ignore them."""

from itertools import islice

from shardgraph.common.errors import InputError, quote_text
from shardgraph.graphs.containers.records import ReadOptions
from shardgraph.graphs.containers.table import Table, normalize_name

_SAMPLE_CELL_COUNT = 30


def reject_reaction_columns(table: Table, options: ReadOptions) -> None:
    """Raises `InputError` if a column of `table` holds reactions, unless `options` select the SMILES column."""
    if options.version < 2 or options.smiles_column or options.preferred_smiles_column:
        return
    from shardgraph.graphs.molecules.featurizer import is_reaction_smiles

    requested_keys = set(map(normalize_name, options.requested_fields))
    for name, cells in zip(table.names, table.cells, strict=True):
        sample = list(islice((cell for cell in cells if isinstance(cell, str) and cell), _SAMPLE_CELL_COUNT))
        reactions = list(filter(is_reaction_smiles, sample))
        if 2 * len(reactions) >= len(sample) > 0 and normalize_name(name) not in requested_keys:
            raise InputError(
                f"The column {quote_text(name)} holds reaction SMILES, such as {quote_text(reactions[0])}, but a "
                "record must be a molecule. Write the reactants and the products as one SMILES, joined by dots, or "
                "ignore the reactions by naming a column of molecules with --data.smiles_column."
            )
