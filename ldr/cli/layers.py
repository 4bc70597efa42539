"""What lies between the packaged configs and the command line: a user's file, and `init`'s run."""

import json
from pathlib import Path
from typing import Any

import yaml
from omegaconf import OmegaConf

from ldr.cli import verbatim
from ldr.cli.settings import GROUPS, OBSERVERS, Model
from ldr.cli.usage import keys
from ldr.errors import LDRError
from ldr.files import expand
from ldr.fitted.snapshot import manifest_of

Layer = dict[str, Any]
"""Nested settings, with any interpolations still unresolved."""


def locate(folder: str | None, name: str) -> Path:
    """The file that `--config-dir` and `--config-name` mean."""
    path = expand(folder or ".") / expand(name)
    return path if path.is_file() or path.suffix in (".yaml", ".yml") else Path(f"{path}.yaml")


def read(path: Path, command: str) -> Layer:
    """Read here and not by Hydra, for which a packaged file of the same name would win."""
    try:
        layer: Any = OmegaConf.to_container(OmegaConf.load(path))
        as_text = yaml.load(path.read_bytes(), yaml.BaseLoader)
    except (OSError, UnicodeError, yaml.YAMLError) as error:
        raise LDRError(f"Cannot read the settings in {path}: {error}") from error
    if not isinstance(layer, dict):
        raise LDRError(f"{path} must map settings to values.")
    for key in verbatim.keys(command):  # YAML would read a column named 007 as 7
        group, _, name = key.rpartition(".")
        node, texts = (
            (layer.get(group), as_text.get(group)) if layer and group else (layer, as_text)
        )
        if isinstance(node, dict) and node.get(name) is not None:
            node[name] = texts.get(name, node[name])
    named = {group: {"name": layer[group]} for group in GROUPS if isinstance(layer.get(group), str)}
    return layer | named


def inherited(run: Path) -> Layer:
    """The choices of a run that another goes on from."""
    try:
        saved = json.loads(manifest_of(run))["settings"]
        groups = {"model": {key: saved[key] for key, _ in keys(Model) if key in saved}}
        for group in ("posterior", "hyperposterior", "sharing"):
            schema, _ = GROUPS[group][saved[group]]
            groups[group] = {"name": saved[group]} | {key: saved[key] for key, _ in keys(schema)}
    except (OSError, KeyError, TypeError, ValueError):
        return {}  # loading the run will say what is wrong with it
    # Text from a run's files is never interpolated.
    return {
        group: {
            key: verbatim.escaped(x) if isinstance(x, str) else x
            for key, x in node.items()
            if not isinstance(x, dict | list)
        }
        for group, node in groups.items()
    }


def choices(layer: Layer, typed: dict[str, Any]) -> tuple[dict[str, Any], Layer]:
    """The choices of groups that `train`'s settings imply, and what is left of the layer.

    A file's settings for one choice must not undo the command line's choice of another.
    """
    implied, left = {}, dict(layer)
    if "data.path" in typed or (isinstance(data := layer.get("data"), dict) and "path" in data):
        implied["data"] = "table"
    for group in GROUPS:
        if isinstance(node := layer.get(group), dict) and "name" in node:
            implied.setdefault(group, node["name"])
            if typed.get(group, implied[group]) != node["name"]:
                del left[group]
    for group in OBSERVERS:
        if f"{group}._target_" in typed:
            implied[group] = "none"
        if group not in layer:
            continue
        if not isinstance(node := layer[group], dict):
            implied[group] = left.pop(group) or "none"
        elif group in typed:
            names = typed[group] if isinstance(typed[group], list) else [typed[group]]
            left[group] = {name: entry for name, entry in node.items() if name in names}
        else:  # its entries take the place of the default's
            implied[group] = "none"
    return implied, left
