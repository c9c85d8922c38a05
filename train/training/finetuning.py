"""Initializes a run from the parameters of another, the source run."""

import re
from dataclasses import replace
from typing import Any

import jax
import numpy as np

from shardgraph.common.config_traits import Trait
from shardgraph.common.errors import InputError
from shardgraph.common.trust import check_trust
from shardgraph.graphs import Schema
from shardgraph.graphs.sources.paths import make_absolute_path
from shardgraph.parallel.logging import log_message
from shardgraph.train.config import Config, FinetuneConfig, get_keys_with_trait
from shardgraph.train.config_loader import CONFIG_FILE, flatten_config
from shardgraph.train.config_structures import format_config_value
from shardgraph.train.execution.functional_model import Params
from shardgraph.train.persistence.checkpoints import CheckpointReader, flatten_tree
from shardgraph.train.persistence.run_directory import RunDirectory


def inherit_from_source_run(config: Config) -> tuple[Config, Schema]:
    """Returns `config` with the architecture and the input features of its source run, and that run's schema.

    A run that has started stores both itself, so it resumes even if the source run is deleted.
    """
    finetune = replace(config.finetune, run=make_absolute_path(config.finetune.run or ""))
    run_directory = RunDirectory(config.run_dir)
    has_started = run_directory.contains_run() and run_directory.read()[0].finetune.run == finetune.run
    source_config, source_metadata = (run_directory if has_started else _open_source_run(finetune)).read()
    schema = source_metadata.schema

    model = replace(config.model, **_get_fixed_options("model", config, source_config, finetune))
    if isinstance(finetune.freeze, int) and finetune.freeze > model.layers:
        raise InputError(f"finetune.freeze is {finetune.freeze}, but {finetune.run} has {model.layers} layers.")
    data = config.data
    if not data.features:
        source_data = source_config.data
        data = replace(
            data, features=source_data.features, categorical=source_data.categorical, numerical=source_data.numerical
        )
    if data.order and not schema.order:
        raise InputError(f"data.order is set, but {finetune.run} has no order. Leave it out to fine-tune.")
    if schema.smiles_column and schema.coordinates:  # The version determines whether hydrogens are nodes.
        data = replace(data, version=min(data.version, max(schema.data_version, 2)))
    data = replace(
        data,
        **_get_fixed_options("data", config, source_config, finetune),
        order=data.order or schema.order,
        descriptors=schema.has_descriptors if data.descriptors is None else data.descriptors,
        directed=schema.directed if data.directed is None else data.directed,
        coordinates=list(schema.coordinates) if data.coordinates is None else data.coordinates,
    )
    return replace(config, data=data, model=model, finetune=finetune), schema


def load_initial_params(finetune: FinetuneConfig, schema: Schema, random_params: Params) -> Params:
    """Returns the source run's parameters with a new head.

    Args:
        finetune: Names the source run and its step.
        schema: That of the new run. The embedding of a new category starts as that of "other".
        random_params: Initialized parameters, which supply the head and whatever the source run lacks.
    """
    source_run = _open_source_run(finetune)
    source_config, source_metadata = source_run.read()
    checkpoints = CheckpointReader(source_run.storage)
    step = checkpoints.resolve_step(finetune.step)
    # Read by name, because building the source model would import its head, which the new run does not use.
    source_arrays = checkpoints.read_arrays(step, source_config.optim.inference_item_name)

    params = flatten_tree(random_params)
    for name, values in source_arrays.items():
        if name.startswith("head.") or name not in params:
            continue
        if match := re.fullmatch(r"embedding\.(?:incoming\.)?(nodes|edges|pair_inputs)\.table", name):
            source_rows = getattr(schema, match[1]).map_embedding_rows(getattr(source_metadata.schema, match[1]))
            values = values[np.array([-1, *source_rows]) + 1]
        if values.shape != params[name].shape:
            raise InputError(
                f"The parameter {name} has the shape {values.shape} in {source_run.path}, but {params[name].shape} in "
                "the new model. Has its class or that run's config.yaml been edited?"
            )
        params[name] = values
    frozen = "nothing" if finetune.freeze is None else f"the embedding and {finetune.freeze} layer(s)"
    log_message(
        f"fine-tuning: from step {step} of {source_run.path}, with a new head; frozen: {frozen} (finetune.freeze)"
    )
    return jax.tree.unflatten(jax.tree.structure(random_params), params.values())


def _get_fixed_options(section: str, config: Config, source_config: Config, finetune: FinetuneConfig) -> dict[str, Any]:
    """Returns the source run's values of the fixed fields of `section`. Raises if `config` requests another."""
    requested, source, defaults = flatten_config(config), flatten_config(source_config), flatten_config(Config())
    options = {}
    inherited = {}
    for key in sorted(get_keys_with_trait(Trait.FIXED_IN_FINETUNING)):
        key_section, _, name = key.partition(".")
        if key_section != section:
            continue
        if requested[key] not in (source[key], defaults[key]):
            raise InputError(
                f"{key} is {format_config_value(requested[key])}, but {finetune.run} has "
                f"{format_config_value(source[key])}. Leave it out to fine-tune."
            )
        if requested[key] != source[key]:
            inherited[key] = source[key]
        options[name] = getattr(getattr(source_config, section), name)
    check_trust(inherited, f"{finetune.run}/{CONFIG_FILE}")
    return options


def _open_source_run(finetune: FinetuneConfig) -> RunDirectory:
    source_run = RunDirectory(finetune.run or "")
    if members := source_run.list_members():
        raise InputError(
            f"{source_run.path} holds several runs. Name one to start from, such as {source_run.path}/{members[0]}."
        )
    return source_run
