from .config import ModelConfig as ModelConfig
from .signature import Signature as Signature
from .transformer import GraphTransformer as GraphTransformer
from .transformer import States as States
