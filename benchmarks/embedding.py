"""Times `embed` against plain PyTorch, from Python and as complete commands. It needs the extra `encoders`.

The texts are the docstrings of the standard library, whose lengths vary as much as those of other text.
"""

import argparse
import ast
import json
import sys
import sysconfig
import warnings
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
from measuring import COMMAND, run_process
from workers import BENCHMARK_DIRECTORY, TORCH_ENVIRONMENT

# The method and the batch size that embedding_worker.py takes.
VARIANTS = ("shardgraph", 0), ("unsorted", 32), ("sorted", 8), ("sorted", 16), ("sorted", 32)
COMMAND_CASE = "the complete command"
SECOND_CALL_CASE = "a second call from Python"


def collect_docstrings() -> np.ndarray:
    """Returns the distinct docstrings of the standard library's functions and classes, shuffled."""
    docstrings = set()
    for path in Path(sysconfig.get_path("stdlib")).glob("**/*.py"):
        if not {"site-packages", "test", "tests"} & set(path.parts):
            with warnings.catch_warnings(action="ignore"):
                nodes = ast.walk(ast.parse(path.read_bytes()))
            definitions = [node for node in nodes if isinstance(node, ast.FunctionDef | ast.ClassDef)]
            docstrings.update(map(ast.get_docstring, definitions))
    return np.random.default_rng(0).permutation(np.array(sorted(filter(None, docstrings)), object))


def measure_variant(*arguments: object) -> dict[str, float]:
    """Runs embedding_worker.py with `arguments`, and returns the seconds of both cases."""
    result = run_process(sys.executable, BENCHMARK_DIRECTORY / "embedding_worker.py", *arguments, **TORCH_ENVIRONMENT)
    second_call_seconds = float(result.output)
    return {COMMAND_CASE: result.seconds - second_call_seconds, SECOND_CALL_CASE: second_call_seconds}


def compare_embedding(model_name: str, texts: np.ndarray, directory: Path) -> None:
    """Prints the table rows for `texts`. The input, the output and the caches go to `directory`."""
    source = directory / "texts.jsonl"
    output = directory / "embeddings.npy"
    source.write_text("\n".join(json.dumps({"text": text}) for text in texts))
    caches = {"SHARDGRAPH_CACHE": f"{directory}/cache", "JAX_COMPILATION_CACHE_DIR": f"{directory}/compiled"}
    arguments = model_name, source, "--column=text", "--long-text=cut", f"--output={output}"
    command_seconds = run_process(*COMMAND, "embed", *arguments, **caches).seconds
    shardgraph, unsorted, *by_length = (measure_variant(*variant, model_name, source, output) for variant in VARIANTS)
    shardgraph[COMMAND_CASE] = command_seconds
    for case, seconds in shardgraph.items():
        baselines = unsorted[case], min(variant[case] for variant in by_length)
        cells = " | ".join(f"{baseline:.1f} s | {baseline / seconds:.1f}×" for baseline in baselines)
        print(f"| {len(texts):,} | {case} | {seconds:.1f} s | {cells} |", flush=True)


parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("text_counts", nargs="*", type=int, default=[100, 3000], metavar="COUNT", help="numbers of texts")
parser.add_argument("--model", default="sentence-transformers/all-MiniLM-L6-v2", help="the encoder")
options = parser.parse_args()

all_texts = collect_docstrings()
print("| texts | timed | Shardgraph | PyTorch | ratio | PyTorch, sorted by length | ratio |\n" + "| --- " * 7 + "|")
for text_count in options.text_counts:
    with TemporaryDirectory() as scratch_directory:
        compare_embedding(options.model, all_texts[:text_count], Path(scratch_directory))
