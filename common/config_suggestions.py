"""Suggests a config key for an unknown one: by meaning if another library has that name, and otherwise by spelling."""

import re
from collections.abc import Collection
from difflib import get_close_matches

# The names in PyG, GraphGPS, Chemprop, Optax, Lightning and Hugging Face. A name that has a section applies only in it.
_SYNONYMS = {
    "data.path": "dataset data_path data_dir data_file dataset_dir root file input train_file data.dir data.name "
    "dataset.dir dataset.name",
    "data.targets": "target label labels y target_column target_columns label_column label_columns target_cols",
    "data.features": "feature feature_columns descriptors_columns extra_features",
    "data.smiles_column": "smiles smiles_columns smiles_col",
    "data.split": "split_type split_mode splitter",
    "data.split_column": "splits_column",
    "data.split_fractions": "split_sizes split_size split_ratio split_ratios test_size val_size val_ratio test_ratio",
    "data.split_seed": "data_seed",
    "data.folds": "num_folds k_fold k_folds kfold n_splits cv",
    "data.fold": "split_index fold_index",
    "data.task": "task_type dataset_type",
    "data.level": "task_level",
    "data.coordinates": "pos positions coords",
    "data.normalise": "normalize",
    "model.layers": "depth num_layers layers_mp num_blocks blocks num_hidden_layers",
    "model.node_width": "hidden hidden_size hidden_dim hidden_channels hidden_features dim_hidden dim_inner d_model "
    "dim width channels embed_dim emb_dim embedding_dim embedding_size node_dim message_hidden_dim",
    "model.pair_width": "edge_dim edge_width edge_channels edge_hidden_dim dim_edge pair_dim pair_channels c_z",
    "model.heads": "num_heads nhead nheads attention_heads num_attention_heads",
    "model.kv_heads": "num_kv_heads num_key_value_heads",
    "model.dropout": "dropout_rate dropout_prob dropout_p drop_rate drop_ratio attn_dropout attention_dropout",
    "model.random_walk_steps": "walk_length ksteps rrwp rrwp_steps rwse posenc_rrwp.enable posenc_rwse.enable",
    "model.shortest_path_hops": "max_dist max_hops spatial_pos_max multi_hop_max_dist",
    "model.distance_basis": "num_gaussians num_rbf num_radial",
    "model.rotary": "rope rotary_pct",
    "model.remat": "gradient_checkpointing activation_checkpointing remat_policy",
    "train.steps": "max_steps num_steps total_steps train_steps num_train_steps iterations max_iters decay_steps",
    "train.epochs": "epoch max_epoch max_epochs num_epochs num_train_epochs",
    "train.batch_size": "bs batch global_batch_size train_batch_size",
    "train.microbatch_size": "batch_accumulation accumulate_grad_batches gradient_accumulation_steps "
    "per_device_batch_size per_device_train_batch_size",
    "train.precision": "dtype amp bf16 fp16 mixed_precision",
    "train.loss": "loss_fn loss_fun loss_function criterion",
    "train.metric": "metrics metric_best tracking_metric monitor metric_for_best_model",
    "train.class_weights": "class_weight class_balance pos_weight",
    "train.validate_every": "eval_period eval_every eval_steps eval_interval val_every val_check_interval",
    "train.patience": "early_stopping early_stop early_stopping_patience",
    "optim.name": "optimizer optimiser optim opt optim.type optimizer.type",
    "optim.lr": "learning_rate base_lr max_lr peak_lr peak_value step_size",
    "optim.warmup": "warmup_steps warmup_epochs warmup_ratio warmup_fraction num_warmup_epochs num_warmup_steps",
    "optim.decay": "scheduler lr_scheduler lr_schedule lr_scheduler_type lr_decay optim.schedule train.schedule",
    "optim.weight_decay": "wd l2 l2_reg",
    "optim.clip": "grad_clip clip_grad clip_norm clip_grad_norm clip_grad_norm_value max_norm max_grad_norm "
    "gradient_clip gradient_clip_val gradient_clipping clip_by_global_norm",
    "optim.average": "ema ema_decay ema_rate use_ema polyak moving_average",
    "finetune.run": "pretrained pretrained.dir checkpoint_path checkpoint_frzn model_frzn from_foundation",
    "finetune.freeze": "freeze_encoder freeze_main freeze_layers",
    "mesh.platform": "device accelerator",
    "checkpoint.every": "ckpt_period save_every save_steps save_interval_steps checkpoint_every",
    "checkpoint.keep": "max_to_keep save_top_k save_total_limit keep_last",
    "log.every": "log_every log_interval logging_steps log_every_n_steps",
    "log.wandb": "use_wandb wandb.use",
    "log.wandb_project": "project",
    "run.dir": "out_dir output_dir save_dir log_dir run_dir work_dir run.name",
    "run.seed": "random_seed random_state pytorch_seed",
    "run.seeds": "ensemble_size num_replicates num_seeds repeat",
}
_UNIT_NOTES = {
    "optim.warmup": "It is a fraction of the steps.",
    "train.microbatch_size": "It is the number of graphs that a device processes at once.",
    "train.validate_every": "It is a number of steps.",
    "checkpoint.every": "It is a number of steps.",
}
# Below this similarity, a name such as "momentum" would match an unrelated key.
_MIN_SIMILARITY = 0.8


def _normalize_spelling(name: str) -> str:
    """Returns `name` in lowercase, without the separators of words, and with the prefix n_ as num_."""
    return re.sub("[-_]", "", re.sub("^n[-_]", "num", name.lower()))


_KEY_BY_SYNONYM = {_normalize_spelling(name): key for key, names in _SYNONYMS.items() for name in names.split()}


def suggest_config_key(unknown_key: str, keys: Collection[str]) -> str:
    """Returns a sentence that names those of the dotted `keys` that `unknown_key` may stand for."""
    suggestions = _find_matching_keys(unknown_key, keys)
    if not suggestions:
        return "`shardgraph train --help` lists the keys."
    return f"Did you mean {' or '.join(suggestions)}? {_UNIT_NOTES.get(suggestions[0], '')}".rstrip()


def _find_matching_keys(unknown_key: str, keys: Collection[str]) -> list[str]:
    keys_by_name = {name: [key] for name, key in _KEY_BY_SYNONYM.items()}
    for key in keys:
        keys_by_name[_normalize_spelling(key)] = [key]
        keys_by_name.setdefault(_normalize_spelling(key.partition(".")[2]), []).append(key)
    section, _, field_name = map(_normalize_spelling, unknown_key.rpartition("."))
    names = [f"{section}.{field_name}", f"{section}{field_name}", field_name]
    names += get_close_matches(field_name, keys_by_name, n=1, cutoff=_MIN_SIMILARITY)
    matches = next((keys_by_name[name] for name in names if name in keys_by_name), [])
    return get_close_matches(unknown_key, matches, n=1, cutoff=_MIN_SIMILARITY) or matches
