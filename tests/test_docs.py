"""Checks of the docs that run none of their examples."""

import inspect
import re
import runpy
import subprocess
import sys
from pathlib import Path

from shardgraph.train import Config
from shardgraph.train.config_loader import flatten_config

ROOT = Path(__file__).parents[1]
PAGES = [*ROOT.glob("*.md"), *ROOT.glob("docs/*.md")]


def generate_page(script_name):
    """Runs a script of docs/ as `make docs` does: in a new process, where no function is wrapped to check shapes."""
    return subprocess.check_output([sys.executable, ROOT / "docs" / script_name], text=True)


def list_anchors(page):
    headings = re.findall(r"^#+ (.*)", page.read_text(), re.MULTILINE)
    return [re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings]


def test_settings_page_is_current():
    expected = generate_page("make_settings.py")
    assert (ROOT / "docs/settings.md").read_text() == expected, "run `make docs`"
    assert expected.count("\n| `") == len(flatten_config(Config()))


def test_api_reference_is_current():
    assert (ROOT / "docs/api.md").read_text() == generate_page("make_api.py"), "run `make docs`"


def test_public_functions_document_each_argument():
    make_api = runpy.run_path(str(ROOT / "docs/make_api.py"))
    entries = [entry for package_name in make_api["PACKAGES"] for entry in make_api["list_entries"](package_name)]
    functions = {name: value for name, value in entries if make_api["is_function"](value)}
    assert {"fit", "TrainedModel.predict", "Signature.of", "edge_attention"} <= functions.keys()
    errors = []
    for name, function in functions.items():
        expected = [argument.arg for argument in make_api["list_arguments"](function)]
        documented = [argument for argument, text in make_api["get_argument_descriptions"](function).items() if text]
        if not inspect.getdoc(function) or set(documented) != set(expected):
            errors.append(f"{name} takes {expected}, but its docstring describes {documented}")
    assert not errors, "\n".join(errors)


def test_links_resolve_to_files_and_headings():
    for page in PAGES:
        for path, anchor in re.findall(r"\]\(([\w./-]*)(?:#([\w-]+))?\)", page.read_text()):
            target = page.parent / path if path else page
            assert target.exists(), (page.name, path)
            assert not anchor or anchor in list_anchors(target), (page.name, path, anchor)


def test_mentioned_source_files_exist():
    directories = "benchmarks|common|docs|encoders|examples|graphs|kernels|models|parallel|scripts|tests|train"
    for page in PAGES:
        if page.name != "CHANGELOG.md":
            # The guides also name the files that their reader creates.
            text = re.sub(r"(?:[Cc]reate|[Ww]rite)\s+`[^`]+`", "", page.read_text())
            for path in re.findall(rf"[` ]((?:{directories})/[\w/]+\.py)\b", text):
                assert (ROOT / path).exists(), (page.name, path)


def test_mentioned_config_keys_exist():
    config_keys = flatten_config(Config()).keys()
    section_names = "|".join({key.partition(".")[0] for key in config_keys})
    pattern = rf"(?:--|`)((?:{section_names})\.[a-z_]+)[=`]"
    mentioned_keys = {key for page in PAGES for key in re.findall(pattern, page.read_text())}
    assert len(mentioned_keys) > 40
    # The exceptions are two file names, and the key that the reader of CONTRIBUTING.md adds.
    assert mentioned_keys - config_keys <= {"run.json", "train.csv", "model.common_neighbors"}
