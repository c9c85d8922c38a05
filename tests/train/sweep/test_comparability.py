import pytest

from shardgraph.common.errors import InputError
from shardgraph.train import run_sweep


def test_weights_of_the_metric_cannot_vary(make_tiny_config, tmp_path):
    config = make_tiny_config(tmp_path / "sweep", "--data.targets=[y,kind]")
    with pytest.raises(InputError, match=r"relative_error depends on train\.target_weights\.y"):
        run_sweep(config, overrides=["--sweep.parameters.train.target_weights.y={values: [0.1, 1]}"])
    assert not (tmp_path / "sweep").exists()


def test_trial_with_other_validation_labels_fails(make_tiny_config, tmp_path):
    config = make_tiny_config(tmp_path)
    with pytest.raises(InputError, match="its parameters change the validation split or its labels"):
        run_sweep(config, overrides=["--sweep.parameters.data.missing_values={values: [['1001.5']]}"])
