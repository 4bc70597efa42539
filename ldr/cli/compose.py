"""From the command line to checked configs, through Hydra's compose API.

`hydra.main` is not used: it fails on Python 3.14, and claims an output folder of its own.
"""

import csv
import itertools
import json
from dataclasses import Field, asdict
from difflib import get_close_matches
from pathlib import Path
from typing import Any, NamedTuple

import yaml
from hydra import compose, initialize_config_module
from hydra.core.config_store import ConfigStore
from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.errors import HydraException, MissingConfigException
from omegaconf import DictConfig, OmegaConf
from omegaconf.errors import OmegaConfBaseException

from ldr.cli.folders import earlier_run, fresh_folder
from ldr.cli.settings import COMMANDS, GROUPS, Model
from ldr.cli.usage import keys
from ldr.errors import LDRError, listing
from ldr.files import expand
from ldr.fitted.snapshot import manifest_of

_MODULES = ("backbone", "model.backbone")


class Job(NamedTuple):
    """One run of a command: the words that chose it, and its whole config."""

    overrides: list[str]
    config: Any


def jobs(
    command: str, overrides: list[str], multirun: bool, folder: str | None, name: str | None
) -> list[Job]:
    """Compose every job before the first one runs, so that a mistake costs no training."""
    known = _known_keys(command)
    try:
        user = _read_user_config(folder, name, known)
        choices = [_sweep(word, known) if multirun else [word] for word in overrides]
        found = [
            Job(list(words), _compose(command, list(words), known, folder, user))
            for words in itertools.product(*choices)
        ]
    except (HydraException, OmegaConfBaseException) as error:
        raise LDRError(_explain(error, command)) from error
    if not found:
        raise LDRError("The sweep is empty.")
    if any(getattr(job.config, "resume", False) and not job.config.out for job in found):
        raise LDRError("resume=true needs the out of the run that is to go on.")
    if multirun:
        root = found[0].config.out or fresh_folder(command)
        for number, job in enumerate(found):
            job.config.out = str(Path(root, str(number)))
    return found


def to_yaml(config: Any) -> str:
    """Without `overwrite` and `resume`, which must be asked for each time."""
    settings = {k: value for k, value in asdict(config).items() if k not in ("overwrite", "resume")}
    return yaml.safe_dump(settings, sort_keys=False, allow_unicode=True)


def _known_keys(command: str) -> dict[str, Field[Any]]:
    known = dict(keys(COMMANDS[command]))
    for group, options in GROUPS.items() if command == "train" else ():
        for schema, _ in options.values():
            known |= dict(keys(schema, f"{group}."))
    return known


def _is_verbatim(key: str, known: dict[str, Field[Any]]) -> bool:
    return key in known and "verbatim" in known[key].metadata


def _is_list(entry: Field[Any]) -> bool:
    return "list" in str(entry.type)


def _sweep(word: str, known: dict[str, Field[Any]]) -> list[str]:
    key, _, value = word.partition("=")
    if _is_verbatim(key, known):
        whole = key in ("out", "data.decimal") or value.startswith("[") or Path(value).exists()
        return [word] if whole else [f"{key}={item}" for item in _split(value)]
    parsed = OverridesParser.create().parse_override(word)
    if not parsed.is_sweep_override():
        return [word]
    return [f"{key}={item}" for item in parsed.sweep_string_iterator()]


def _split(text: str) -> list[str]:
    quote = '"' if '"' in text or "'" not in text else "'"
    items = next(csv.reader([text], quotechar=quote, skipinitialspace=True), [])
    return [item.strip() for item in items]


def _verbatim_value(text: str, entry: Field[Any]) -> str | list[str]:
    if _is_list(entry) or (entry.type is Any and text.startswith("[")):
        return _split(text[1:-1] if text.startswith("[") and text.endswith("]") else text)
    quoted = len(text) > 1 and text[0] == text[-1] and text[0] in "'\""  # as Hydra would need
    return text[1:-1] if quoted else text


def _compose(
    command: str,
    words: list[str],
    known: dict[str, Field[Any]],
    folder: str | None,
    user: DictConfig,
) -> Any:
    if bare := [word for word in words if "=" not in word]:
        raise LDRError(
            f"Settings have the form KEY=VALUE, as in data.path=FILE; got {listing(bare)}."
        )
    given = {key.lstrip("+"): value for key, _, value in (word.partition("=") for word in words)}
    for_hydra = []
    if command == "train":
        if nulls := [group for group in GROUPS if given.get(group) == "null"]:
            raise LDRError(f"{nulls[0]} must be one of {', '.join(GROUPS[nulls[0]])}.")
        user = _with_inherited(user, given, known)
        chosen = _implied_groups(given, user)
        user = _without_overruled(user, chosen | given)
        for_hydra = [f"{group}={option}" for group, option in chosen.items() if group not in given]
        if (chosen | given).get("data") != "table":  # the teacher's data.features is a number
            known = known | dict(keys(GROUPS["data"]["teacher"][0], "data."))
    verbatim = {key: value for key, value in given.items() if _is_verbatim(key, known)}
    for word in words:
        key = word.partition("=")[0].lstrip("+")
        if key in verbatim or (command != "train" and word == "data=table"):
            continue
        if any(key.startswith(f"{name}.") for name in _MODULES if name in known):
            for_hydra.append("++" + word.lstrip("+"))  # a module's arguments have no schema
            continue
        if key not in known and (command != "train" or key not in (*GROUPS, "experiment")):
            raise LDRError(_unknown(key, command))
        for_hydra.append(word.lstrip("+"))

    _register(command, user, folder)
    with initialize_config_module("ldr.configs", version_base="1.3"):
        config = compose("_job", for_hydra)
    for key, text in verbatim.items():
        value = _verbatim_value(text, known[key])
        unset = known[key].type is Any and text in ("", "null")
        OmegaConf.update(config, key, None if unset else _escape(value), merge=False)
    if missing := OmegaConf.missing_keys(config):
        needed = " and ".join(f"{key}=..." for key in sorted(missing))
        raise LDRError(f"Give {needed}. See `ldr {command} --help`.")
    return OmegaConf.to_object(OmegaConf.merge(OmegaConf.structured(COMMANDS[command]), config))


def _escape(value: str | list[str]) -> str | list[str]:
    """Keep OmegaConf from reading an interpolation into a name."""
    return (
        [str(_escape(v)) for v in value] if isinstance(value, list) else value.replace("${", r"\${")
    )


def _with_inherited(
    user: DictConfig, given: dict[str, str], known: dict[str, Field[Any]]
) -> DictConfig:
    """A run that goes on from another keeps its choices, unless a recipe or file has its own."""
    init, out = (
        _verbatim_value(given[key], known[key]) if key in given else user.get(key)
        for key in ("init", "out")
    )
    if not init or "experiment" in given:
        return user
    try:
        earlier = earlier_run(str(init), expand(str(out or ".")))
        saved = json.loads(manifest_of(earlier))["settings"]
        groups = {"model": {key: saved[key] for key, _ in keys(Model) if key in saved}}
        for group in ("posterior", "hyperposterior", "sharing"):
            schema, _ = GROUPS[group][saved[group]]
            groups[group] = {"name": saved[group]} | {key: saved[key] for key, _ in keys(schema)}
    except (OSError, KeyError, TypeError, ValueError):
        return user  # loading the run will say what is wrong with it
    # Text from a run's files is never interpolated.
    plain = {
        group: {
            key: _escape(x) if isinstance(x, str) else x
            for key, x in node.items()
            if not isinstance(x, dict | list)
        }
        for group, node in groups.items()
        if group not in user
    }
    return DictConfig(OmegaConf.merge(plain, user))


def _implied_groups(given: dict[str, str], user: DictConfig) -> dict[str, str]:
    """A saved config names its choices, and a path implies a table."""
    nodes = {group: node for group in GROUPS if isinstance(node := user.get(group), DictConfig)}
    chosen = {group: node.name for group, node in nodes.items() if "name" in node}
    if "data.path" in given or "path" in nodes.get("data", ()):
        chosen["data"] = "table"
    return chosen


def _without_overruled(user: DictConfig, chosen: dict[str, str]) -> DictConfig:
    """A file's settings for one choice of a group must not undo the choice of another."""
    kept = user.copy()
    for group in GROUPS:
        node = user.get(group)
        if isinstance(node, DictConfig) and "name" in node and node.name != chosen[group]:
            del kept[group]
    return kept


def _read_user_config(
    folder: str | None, name: str | None, known: dict[str, Field[Any]]
) -> DictConfig:
    """Read here and not by Hydra, for which a packaged file of the same name would win."""
    if folder is not None and not expand(folder).is_dir():
        raise LDRError(f"--config-dir {folder} is not a folder.")
    if name is None:
        return DictConfig({})
    path = expand(folder or ".") / expand(name)
    path = path if path.is_file() or path.suffix in (".yaml", ".yml") else Path(f"{path}.yaml")
    try:
        config = OmegaConf.load(path)
        as_text = OmegaConf.create(yaml.load(path.read_bytes(), yaml.BaseLoader) or {})
    except (OSError, UnicodeError, yaml.YAMLError) as error:
        raise LDRError(f"Cannot read the settings in {path}: {error}") from error
    if not isinstance(config, DictConfig):
        raise LDRError(f"{path} must map settings to values.")
    for group in GROUPS:
        if isinstance(choice := config.get(group), str):
            config[group] = {"name": choice}
    for key in known:  # YAML would read a column named 007 as 7
        value = OmegaConf.select(config, key, throw_on_resolution_failure=False)
        if _is_verbatim(key, known) and value is not None and not isinstance(value, str):
            OmegaConf.update(config, key, OmegaConf.select(as_text, key), merge=False)
    return config


def _register(command: str, user: DictConfig, folder: str | None) -> None:
    store = ConfigStore.instance()
    store.store(f"{command}_schema", COMMANDS[command])
    for group, options in GROUPS.items():
        for name, (schema, _) in options.items():
            store.store(name, schema(name=name), group=f"schema/{group}", package=group)
    store.store("_user", user)
    search = [f"file://{expand(folder).resolve()}"] if folder else []
    store.store("_job", {"defaults": [command, "_user", "_self_"], "hydra": {"searchpath": search}})


def _unknown(key: str, command: str) -> str:
    candidates = [*_known_keys(command), *(GROUPS if command == "train" else ())]
    close = [name for name in candidates if name != key and name.endswith(f".{key}")]
    close = close or get_close_matches(key, [name for name in candidates if name != key], n=1)
    guess = f" Did you mean {close[0]}?" if close else ""
    return f"There is no setting {key}.{guess} See `ldr {command} --help`."


def _explain(error: BaseException, command: str) -> str:
    """Hydra's messages advise adding unknown keys with a plus, and list its search path."""
    if isinstance(error, MissingConfigException) and error.options:
        group, _, name = (error.missing_cfg_file or "").rpartition("/")
        return f"{group} must be one of {', '.join(error.options)}; got {name!r}."
    cause: BaseException | None = error
    while cause is not None and not isinstance(cause, OmegaConfBaseException):
        cause = cause.__cause__ or cause.__context__
    if cause is None:
        first = str(error).strip().splitlines()[0]
        return first.replace("Ambiguous value", "Add --multirun to run several values,")
    key, first = cause.full_key, str(cause).splitlines()[0]
    if not isinstance(cause, KeyError | AttributeError):
        return f"{key}: {first}"
    group = str(key).partition(".")[0]
    for name, (schema, _) in GROUPS.get(group, {}).items():
        if key in dict(keys(schema, f"{group}.")):
            return f"{key} applies to {group}={name} only."
    return _unknown(str(key), command)
