"""The inputs of preprocessing."""

from dataclasses import dataclass, replace

from shardgraph.graphs.config import DataConfig
from shardgraph.graphs.containers.records import ReadOptions
from shardgraph.graphs.encoder_config import EmbedFunction
from shardgraph.graphs.features.columns import FeatureSpec
from shardgraph.graphs.schema import Schema


@dataclass(frozen=True)
class PreprocessingRequest:
    """The arguments of `load_dataset` that determine how a source is preprocessed."""

    config: DataConfig
    schema: Schema | None = None
    """The schema of a trained run. With it, nothing is fitted or inferred."""
    base_schema: Schema | None = None
    """The schema of a run to fine-tune, whose feature transforms are reused."""
    needs_labels: bool = True
    embed: EmbedFunction | None = None
    cuts_large_graphs: bool = False
    """Whether large graphs are cut into subgraphs if `config.subgraph_nodes` is None."""

    @property
    def reference_schema(self) -> Schema | None:
        """The schema whose inputs the data must match, if any."""
        return self.schema or self.base_schema

    @property
    def read_options(self) -> ReadOptions:
        config = self.config
        if self.schema:
            options = self.schema.make_read_options(config.smiles_column)
        else:
            options = ReadOptions(config.targets, config.input_fields, config.smiles_column, None, config.coordinates)
            base = self.base_schema
            options = replace(
                options,
                sequence_column=config.sequence_column,
                alphabet=config.alphabet or (base.alphabet if base else None),
                first_position=config.first_position,
            )
        return replace(
            options, scaffolds=config.split == "scaffold", descriptors=bool(config.descriptors), version=config.version
        )

    @property
    def feature_spec(self) -> FeatureSpec:
        if self.schema:
            return self.schema.feature_spec
        config = self.config
        base_encoders = self.base_schema.pretrained if self.base_schema else {}
        encoders = {
            name: replace(encoder, version=base_encoders[name].version) if name in base_encoders else encoder
            for name, encoder in config.encoder_configs.items()
        }
        pair_fields = config.pair_features
        if pair_fields is None and self.base_schema:
            pair_fields = self.base_schema.pair_fields
        return FeatureSpec(
            dict.fromkeys(config.features),
            config.categorical,
            encoders,
            config.order,
            config.numerical,
            version=config.version,
            pair_fields=pair_fields,
        )
