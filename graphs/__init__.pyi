import shardgraph.common.errors

from .config import DataConfig as DataConfig
from .containers.graph_set import GraphSet as GraphSet
from .containers.records import ReadOptions as ReadOptions
from .containers.records import Records as Records
from .dataset import Dataset as Dataset
from .dataset import load_dataset as load_dataset
from .prediction_inputs import PredictionInputs as PredictionInputs
from .prediction_inputs import read_inputs as read_inputs
from .preprocessing.rejected_records import Rejection as Rejection
from .readers import read_local_path as read_local_path
from .readers.interface import FileReader as FileReader
from .schema import Schema as Schema

# An assignment, because lazy_loader accepts `from ... import` only for modules inside this package.
InputError = shardgraph.common.errors.InputError
