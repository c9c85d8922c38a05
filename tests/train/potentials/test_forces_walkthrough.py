import pytest
from commands import read_doc_sections, run_doc_section


@pytest.mark.slow
def test_walkthrough_runs_as_written(tmp_path):
    run_doc_section(read_doc_sections("forces.md")["Walk-through"], tmp_path)
