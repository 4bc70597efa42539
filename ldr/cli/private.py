"""All that is used of Hydra's internals. pyproject.toml holds Hydra to one minor version for it.

They are the parts of `hydra.main`, which cannot be used whole: it fails on Python 3.14, gives
every mistake status 1 and a traceback, and reads paths and column names by its own grammar.
"""

from hydra._internal.callbacks import Callbacks
from hydra._internal.config_loader_impl import ConfigLoaderImpl, get_overrides_dirname
from hydra._internal.core_plugins.basic_sweeper import BasicSweeper, BasicSweeperConf
from hydra._internal.utils import create_config_search_path

__all__ = [
    "BasicSweeper",
    "BasicSweeperConf",
    "Callbacks",
    "ConfigLoaderImpl",
    "create_config_search_path",
    "get_overrides_dirname",
]
