"""An import hook that checks type and shape annotations at run time.

It replaces `jaxtyping.install_import_hook`, which fails on Python 3.15 as of jaxtyping 0.3.11.
"""

import ast
import sys
from importlib.machinery import PathFinder, SourceFileLoader

from beartype import BeartypeConf, beartype
from jaxtyping import jaxtyped

_DECORATOR_NAME = "__check_annotations__"
_check_annotations = jaxtyped(typechecker=beartype(conf=BeartypeConf(is_pep484_tower=True)))


def install_shape_checks(*package_names):
    """Decorates every function and dataclass of the modules of `package_names` that are imported afterwards."""
    sys.meta_path.insert(0, _CheckingFinder(package_names))


class _CheckingFinder:
    def __init__(self, package_names):
        self._prefixes = tuple(f"{name}." for name in package_names)

    def find_spec(self, name, path=None, target=None):
        if not name.startswith(self._prefixes):
            return None
        spec = PathFinder.find_spec(name, path, target)
        if spec and isinstance(spec.loader, SourceFileLoader):
            spec.loader = _CheckingLoader(name, spec.origin)
        return spec


class _CheckingLoader(SourceFileLoader):
    def get_code(self, name):
        """Compiles the module without the bytecode cache, which unchecked imports share."""
        tree = ast.parse(self.get_source(name), self.path)
        for node in list(ast.walk(tree)):
            if isinstance(node, ast.FunctionDef | ast.ClassDef):
                decorator = ast.copy_location(ast.Name(_DECORATOR_NAME, ast.Load()), node)
                # Outermost on a class, to follow `dataclass`. Innermost on a function, so that `custom_vjp` keeps
                # its methods.
                index = 0 if isinstance(node, ast.ClassDef) else len(node.decorator_list)
                node.decorator_list.insert(index, decorator)
        return compile(tree, self.path, "exec", dont_inherit=True)

    def exec_module(self, module):
        setattr(module, _DECORATOR_NAME, _check_annotations)
        super().exec_module(module)
