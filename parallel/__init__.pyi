from .config import MeshConfig as MeshConfig
from .config import MeshError as MeshError
from .contraction import fwl2 as fwl2
from .mesh import make_mesh as make_mesh
from .mesh import start_devices as start_devices
from .rows import Rows as Rows
