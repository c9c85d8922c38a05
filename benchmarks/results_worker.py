"""Trains one run for results.py, and prints its metrics on one split as JSON. It evaluates no other split."""

import argparse
import json

from shardgraph.train import TrainedModel, fit, read_config

parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
parser.add_argument("--preset", help="by default the default config")
parser.add_argument("--split", required=True, help="the split to evaluate")
if __name__ == "__main__":
    options, overrides = parser.parse_known_args()
    model = fit(read_config(options.preset, overrides))
    result = model.evaluate(options.split)
    if isinstance(model, TrainedModel):
        result["label_deviations"] = model.predict_split(options.split).graphs.labels.std(axis=0).tolist()
        result["parameter_count"] = model.parameter_count
    print(json.dumps(result))
