"""Estimate whether a config fits a target, on which mesh, and at what cost. Requires no accelerator."""

import argparse
import json
from importlib import import_module
from typing import TYPE_CHECKING, Any

from shardgraph.common.errors import InputError
from shardgraph.parallel.chips import GIB
from shardgraph.parallel.machine import parse_target
from shardgraph.scripts.arguments import add_config_argument
from shardgraph.train.config_loader import build_config, collect_config_values

if TYPE_CHECKING:
    from shardgraph.train.planning import Plan

# Replaces the dataset, and the keys that depend on its task, when only --nodes is given.
_PLACEHOLDER_DATA_VALUES = {
    "data.path": "example:triangles-256",
    "data.task": "regression",
    "train.loss": None,
    "train.metric": None,
    "train.class_weights": None,
}
_PLACEHOLDER_FORCE_VALUES = {"data.targets": ["energy", "forces"], "train.energy": "energy", "train.forces": "forces"}
_MEMORY_NOTES = {
    "fitted": "",
    "compiler": ", by the compiler's memory analysis",
    "inapplicable": ", for the complete built-in model: no compiler for this target is available to analyze this one",
}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_config_argument(parser)
    parser.add_argument("--target", required=True, help="v4-N, v5e-N, v5p-N, v6e-N, tpu7x-N, h100-N or cpu-N")
    parser.add_argument("--nodes", type=int, help="plan for graphs with this node count instead of the dataset's")
    parser.add_argument(
        "--compile", action="store_true", help="also compile the train step ahead of time (h100 and cpu targets)"
    )
    parser.add_argument("--json", action="store_true", help="print one JSON object")


def run_command(options: argparse.Namespace, overrides: list[str]) -> None:
    """Prints the plan for `options.config` with `overrides` on `options.target`."""
    cluster = parse_target(options.target)
    config_values = collect_config_values(options.config, overrides)
    graph_count = graphs = None
    if not config_values.get("data.path"):
        if options.nodes is None:
            raise InputError("plan requires a dataset or a graph size. Pass --data.path=FILE or --nodes=N.")
        config_values = {key: value for key, value in config_values.items() if not key.startswith("data.")}
        if config_values.get("model.architecture") == "potential":
            graphs = {"train": _make_placeholder_structures()}
            config_values |= _PLACEHOLDER_FORCE_VALUES
        else:
            config_values |= _PLACEHOLDER_DATA_VALUES
        graph_count = build_config(config_values).train.batch_size if "train.batch_size" in config_values else 1
    if options.nodes is not None:  # It asks about whole graphs of that size.
        config_values = {"data.subgraph_nodes": 0} | config_values
    config = build_config(config_values)
    from shardgraph.parallel import MeshConfig, start_devices
    from shardgraph.train.planning import select_plan, suggest_memory_fix
    from shardgraph.train.training.setup import TrainingSetup

    may_compile = options.compile or config.model.has_custom_classes or config.model.is_ablated
    if may_compile and cluster.device_spec.platform == "cpu":
        start_devices(MeshConfig(cpu_devices=cluster.device_count))
    setup = TrainingSetup.from_config(config, graphs, named_keys=config_values)
    workload = setup.workload
    if options.nodes is not None:
        workload = workload.resize_graphs(
            options.nodes, graph_count or min(len(setup.training_graphs), config.train.batch_size)
        )
    plan = select_plan(setup.config, workload, cluster)
    summary = _summarize_plan(plan)
    summary["remedy"] = None if plan.fits else suggest_memory_fix(setup.config, plan)
    if options.compile:
        from shardgraph.train.diagnostics.aot import compile_step

        compiled = compile_step(setup, plan)
        summary["compiled"] = {
            "peak_bytes_per_device": compiled.peak_bytes,
            "sent_bytes_per_device": compiled.sent_bytes,
        }
        if cluster.device_spec.platform == "gpu":
            summary["compiled"]["kernel_launches"] = compiled.kernels.launch_count
            summary["compiled"]["moved_bytes_per_device"] = compiled.kernels.moved_bytes
    print(json.dumps(summary) if options.json else _format_summary(summary))


def _make_placeholder_structures() -> list[Any]:
    """Returns two labeled molecules, which stand in for the data of a potential."""
    import_module("shardgraph.graphs.readers.structures")  # It names the extra if ASE is missing.
    import numpy as np
    from ase import Atoms

    molecules = [Atoms("H2", [(0, 0, 0), (0, 0, length)], info={"energy": length}) for length in (0.7, 0.8)]
    for atoms in molecules:
        atoms.arrays["forces"] = np.array([(0, 0, 0.5), (0, 0, -0.5)])
    return molecules


def _summarize_plan(plan: "Plan") -> dict[str, Any]:
    """Returns `plan` under the keys of `plan --json`."""
    device_workload = plan.largest_shard
    roofline = plan.estimate
    return {
        "target": plan.cluster.name,
        "fits": plan.fits,
        "nodes": int(device_workload.workload.n_node.max()),
        "graphs_per_step": min(len(device_workload.workload.n_node), plan.config.train.batch_size),
        "mesh": {"data": device_workload.data_axis_size, "pair": device_workload.pair_axis_size},
        "schedule": plan.config.mesh.schedule,
        "group": device_workload.matmul_plan.stages[0].group_size,
        "kernels": {"attention": device_workload.attention_backend, "chains": device_workload.pair_backend},
        "remat": plan.config.model.remat,
        "rows_per_device": device_workload.row_count,
        "rows_per_chunk": device_workload.chunk_row_count,
        "peak_bytes_per_device": plan.peak_bytes,
        "memory_source": plan.memory_source,
        "custom_classes": plan.config.model.has_custom_classes,
        "memory_bytes_per_device": plan.cluster.memory_bytes,
        "sent_bytes_per_device": round(roofline.sent_bytes),
        "step_seconds": roofline.seconds,
        "bound": plan.bound,
        "seconds": roofline.seconds_by_resource,
    }


def _format_summary(summary: dict[str, Any]) -> str:
    mesh = f"data {summary['mesh']['data']} × pair {summary['mesh']['pair']}"
    if summary["mesh"]["pair"] > 1:
        mesh += f", schedule {summary['schedule']}"
        if summary["schedule"] == "hybrid":
            mesh += f", in groups of {summary['group']}"
    durations = ", ".join(f"{name} {seconds:.3g} s" for name, seconds in summary["seconds"].items())
    lines = {
        "graphs": f"{summary['graphs_per_step']:,} a step, of up to {summary['nodes']:,} nodes",
        "mesh": mesh,
        "rows": f"{summary['rows_per_device']:,} on a device, {summary['rows_per_chunk']:,} at once",
        "kernels": ", ".join(f"{key} {backend}" for key, backend in summary["kernels"].items()),
        "remat": summary["remat"],
        "memory": f"about {_format_bytes(summary, 'peak')} of {_format_bytes(summary, 'memory')} a device",
        "traffic": f"{_format_bytes(summary, 'sent')} sent by a device in a step",
        "step": f"about {summary['step_seconds']:.3g} s at peak rates, bound by {summary['bound']} ({durations})",
    }
    lines["memory"] += _MEMORY_NOTES[summary["memory_source"]]
    if summary["custom_classes"]:
        lines["step"] += "; this and the traffic are those of the built-in model"
    if compiled := summary.get("compiled"):
        lines["compiled"] = (
            f"{_format_bytes(compiled, 'peak')} a device; "
            f"{_format_bytes(compiled, 'sent')} sent for one microbatch and the update"
        )
        if "kernel_launches" in compiled:
            moved_size = _format_bytes(compiled, "moved")
            lines["compiled"] += f"; {compiled['kernel_launches']:,} kernel launches move {moved_size}"
    if summary["memory_source"] == "inapplicable":
        verdict = "fits" if summary["fits"] else "does not fit"
        heading = f"Estimate: the complete built-in model {verdict} {summary['target']}. This model may differ."
    elif summary["fits"]:
        heading = f"Estimate: fits {summary['target']}."
    else:
        heading = f"Estimate: does not fit {summary['target']}. {summary['remedy']}"
    return "\n".join([heading, *(f"  {label:<9}{text}" for label, text in lines.items())])


def _format_bytes(summary: dict[str, Any], key_prefix: str) -> str:
    byte_count = summary[f"{key_prefix}_bytes_per_device"]
    return f"{byte_count / GIB:,.1f} GiB" if byte_count >= GIB else f"{byte_count / 2**20:,.1f} MiB"
