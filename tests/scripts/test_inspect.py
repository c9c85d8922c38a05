import json

from shardgraph.scripts.main import main


def test_inspect_shows_counts_labels_and_rejected_rows(tmp_path, capsys):
    path = tmp_path / "my.csv"
    path.write_text("smiles,active\n" + "CCO,yes\nC,no\nCN,\nO,no\n" * 2 + "junk,no\n")
    assert main(["inspect", str(path)]) == 0
    output = capsys.readouterr().out
    assert "9 record(s), 8 graph(s), 14 nodes, 6 edges" in output
    assert "labels 'active': 6 given, 2 missing; 4 of 'no', 2 of 'yes'" in output
    assert "line 10 of my.csv: 'junk' is not a valid SMILES" in output
    assert main(["inspect", str(path), "--data.targets=[activ]"]) == 2
    assert "Did you mean 'active'?" in capsys.readouterr().err


def test_inspect_accepts_unlabeled_data_that_train_rejects(tmp_path, capsys):
    path = tmp_path / "g.edgelist"
    path.write_text("a b\nb a\nb c\n")
    assert main(["inspect", str(path), "--json"]) == 0
    summary = json.loads(capsys.readouterr().out)
    assert (summary["nodes"], summary["edges"], summary["distinct_edges"]) == (3, 3, 2)
    assert main(["train", f"--data.path={path}", f"--run.dir={tmp_path}/run"]) == 2
    assert "--data.task=link" in summary["problem"] in capsys.readouterr().err
