"""From overrides to checked settings. Hydra's sweepers and launchers compose their jobs here."""

import copy
import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import asdict
from typing import Any, NamedTuple

import yaml
from hydra import version
from hydra.core.config_store import ConfigStore
from hydra.core.hydra_config import HydraConfig
from hydra.core.object_type import ObjectType
from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.core.override_parser.types import Override
from hydra.core.utils import setup_globals
from hydra.errors import HydraException
from hydra.types import RunMode
from omegaconf import DictConfig, OmegaConf
from omegaconf.errors import OmegaConfBaseException

from ldr.cli import layers, mistakes, private, verbatim
from ldr.cli.folders import earlier_run, fresh_folder
from ldr.cli.settings import COMMANDS, FITTING, GROUPS
from ldr.cli.usage import groups, known_keys
from ldr.errors import LDRError
from ldr.files import expand

PRIMARY = "_job"
"""The config that joins a command's packaged one to the user's."""

_ASKED_EACH_TIME = ("overwrite", "resume")
_WITHOUT_SCHEMA = ("backbone.", "model.backbone.", "logger.", "callbacks.")
_OF_SWEEPS = ("hydra/launcher", "hydra/sweeper", "hydra.launcher", "hydra.sweep")
_HYDRAS_FOLDER = ("${hydra:runtime.output_dir}", "${hydra:run.dir}")


class Composer(private.ConfigLoaderImpl):
    """Hydra's config loader, with the rules of one command. Launchers pickle it for their jobs.

    Args:
        folder: What `--config-dir` names.
        name: What `--config-name` names.
    """

    def __init__(self, command: str, folder: str | None = None, name: str | None = None) -> None:
        version.setbase("1.3")
        setup_globals()
        if folder is not None and not expand(folder).is_dir():
            raise LDRError(f"--config-dir {folder} is not a folder.")
        self.command, self.fresh_folder = command, str(fresh_folder(command))
        self._user, folders = {}, [expand(folder)] if folder else []
        if name is not None:
            self._user = layers.read(path := layers.locate(folder, name), command)
            folders += [path.parent] * ("defaults" in self._user)
        places = [f"file://{each.resolve()}" for each in folders]
        if isinstance(block := self._user.get("hydra"), dict):  # only a primary config may have it
            places += OmegaConf.create(block.pop("searchpath", []))
        search = private.create_config_search_path("pkg://ldr.configs")
        schemas = search.get_path().pop()
        for place in places:
            search.append("user", place)
        search.append(schemas.provider, schemas.path)
        super().__init__(search)

    def start(self, words: list[str], multirun: bool) -> DictConfig:
        """The config of a whole command line. Its `hydra.mode` says whether that is a sweep."""
        overrides = verbatim.for_hydra(self.command, words, multirun)
        overrides += ["hydra.mode=MULTIRUN"] * multirun
        config = self.load_configuration(PRIMARY, overrides, RunMode.MULTIRUN)
        if is_sweep(config):
            return config if multirun else self.start(words, True)
        for override in self.parse(overrides):
            if override.is_sweep_override() or override.key_or_group.startswith(_OF_SWEEPS):
                raise LDRError(f"{override.input_line} is for a sweep. Add --multirun.")
        return config

    def parse(self, overrides: list[str]) -> list[Override]:
        """By Hydra's grammar."""
        return OverridesParser.create(self).parse_overrides(overrides)

    def swept(self, config: DictConfig) -> list[Override]:
        """What a sweeper is given: the `params` of its own config, then the command line."""
        params = config.hydra.sweeper.get("params") or {}
        typed = unresolved(config, "hydra.overrides.task")
        return self.parse([f"{key}={values}" for key, values in params.items()] + typed)

    def load_configuration(
        self,
        config_name: str | None,
        overrides: list[str],
        run_mode: RunMode,
        from_shell: bool = True,
        validate_sweep_overrides: bool = True,
    ) -> DictConfig:
        """The packaged configs, then `init`'s choices, then the user's file, then the overrides."""
        parsed = self.parse(overrides)
        typed = {override.key_or_group: override.value() for override in parsed}
        layer = self._user
        if self.command == "train" and "experiment" not in typed:
            layer = self._inherited(parsed, typed, run_mode) | layer
        config = self._compose(parsed, typed, layer, run_mode)
        self._place(config, typed)
        return config

    def load_sweep_config(self, master_config: DictConfig, sweep_overrides: list[str]) -> Any:
        """Checked, because the basic sweeper loads every job before the first one runs."""
        config = super().load_sweep_config(master_config, sweep_overrides)
        with as_job(config) as job:
            settings(self.command, job)
        return config

    def get_group_options(
        self,
        group_name: str,
        results_filter: ObjectType | None = ObjectType.CONFIG,
        config_name: str | None = None,
        overrides: list[str] | None = None,
    ) -> list[str]:
        """For `glob()` and completion, without the groups that the command cannot use."""
        hidden = {"schema", *groups("train")} - {*groups(self.command)}
        if group_name in hidden:
            return []
        options = super().get_group_options(group_name, results_filter, None, overrides)
        return [option for option in options if group_name or option not in hidden]

    def _inherited(
        self, parsed: list[Override], typed: dict[str, Any], run_mode: RunMode
    ) -> layers.Layer:
        init, out = (typed.get(key, self._user.get(key)) for key in ("init", "out"))
        if not init or not isinstance(init, str):  # which may be a sweep
            return {}
        if "${hydra:job.num" in init or "${hydra:job.id" in init:
            raise LDRError("init is read before jobs are numbered. Sweep it, as in init=A,B.")
        entry = known_keys(self.command)["init"]
        init, out = (str(verbatim.value(str(path), entry)) for path in (init, out or "."))
        if "${" in init + out:
            with (
                suppress(HydraException, OmegaConfBaseException),  # to be raised by the next pass
                as_job(self._compose(parsed, typed, self._user, run_mode)) as job,
            ):
                init, out = job.init, job.out or "."
        return layers.inherited(earlier_run(init, expand(out)))

    def _compose(
        self, parsed: list[Override], typed: dict[str, Any], layer: layers.Layer, run_mode: RunMode
    ) -> DictConfig:
        implied: dict[str, Any] = {}
        if self.command in FITTING:
            implied, layer = layers.choices(layer, typed)
        _register(self.command, implied, layer)
        # These are set afterwards: Hydra would take `run=...` for a group, given a folder `run`.
        as_typed = verbatim.keys(self.command)
        words = [
            x for each in parsed if each.key_or_group not in as_typed for x in self._word(each)
        ]
        config = super().load_configuration(PRIMARY, words, run_mode)
        own = [override for override in parsed if not override.is_hydra_override()]
        for override in own:
            if override.key_or_group in as_typed and not override.is_sweep_override():
                self._set(config, override.key_or_group, override.value())
        lengths = {"trainer.max_steps", "trainer.max_epochs"} & known_keys(self.command).keys()
        if lengths & typed.keys():  # a file's must not cut the typed one short
            for other in lengths - typed.keys():
                OmegaConf.update(config, other, None)

        config.hydra.overrides.task = [override.input_line for override in own]
        naming = dict(config.hydra.job.config.override_dirname)
        naming["exclude_keys"] = ["out", *_ASKED_EACH_TIME, *naming["exclude_keys"]]
        config.hydra.job.override_dirname = private.get_overrides_dirname(own, **naming)
        return config

    def _word(self, override: Override) -> list[str]:
        """The override, if Hydra needs it, with the plus signs that Hydra needs."""
        key, word = override.key_or_group, str(override.input_line)
        if override.is_hydra_override():
            return [word]
        if key in groups(self.command) and override.value() is None:
            raise LDRError(f"{key} must be one of {', '.join(self.get_group_options(key))}.")
        if key in known_keys(self.command) or key in groups(self.command):
            return [word.lstrip("+")]
        if key.startswith(_WITHOUT_SCHEMA):
            return ["++" + word.lstrip("+")]
        if word == "data=table":  # the only kind that the other commands read
            return []
        if self.get_group_options(key):  # a group of the user's own
            return [word]
        raise LDRError(mistakes.unknown(key, self.command))

    def _set(self, config: DictConfig, key: str, value: Any) -> None:
        group, _, name = key.rpartition(".")
        schema: Any = OmegaConf.get_type(config, group) if group else COMMANDS[self.command]
        if name not in schema.__dataclass_fields__:
            raise LDRError(mistakes.unknown(key, self.command))
        if isinstance(value, str):
            value = verbatim.value(value, schema.__dataclass_fields__[name])
        OmegaConf.update(config, key, value, merge=False)

    def _place(self, config: DictConfig, typed: dict[str, Any]) -> None:
        """`out` is another name for Hydra's folder: that of the run, or of the whole sweep."""
        key = folder_key(config)
        out, folder = unresolved(config, "out"), unresolved(config, key)
        out = None if out in _HYDRAS_FOLDER else out
        if out and folder and ("out" in typed) == (key in typed):
            raise LDRError(f"out and {key} name the same thing. Give one of them.")
        if is_sweep(config) and "hydra.run.dir" in typed:
            raise LDRError("hydra.run.dir is for a single run. A sweep takes hydra.sweep.dir.")
        if config.hydra.job.chdir:
            raise LDRError("hydra.job.chdir would change what relative paths mean. Leave it out.")
        out = (folder if key in typed else out or folder) or None
        if config.get("resume") and not out:
            raise LDRError("resume=true needs the out of the run that is to go on.")
        OmegaConf.update(config, key, os.path.expanduser(out or self.fresh_folder))  # noqa: PTH111
        config.out = "${hydra:sweep.dir}/${hydra:sweep.subdir}" if is_sweep(config) else out


def _register(command: str, implied: dict[str, Any], layer: layers.Layer) -> None:
    store = ConfigStore.instance()
    store.store(f"{command}_schema", COMMANDS[command])
    for group, options in GROUPS.items() if command in FITTING else ():
        for name, (schema, _) in options.items():
            store.store(name, schema(name=name), group=f"schema/{group}", package=group)
    store.store("_user", layer)
    chosen = [{f"override {group}": option} for group, option in implied.items()]
    defaults = ["_self_", "common", command, "_user", *chosen]
    store.store(PRIMARY, {"defaults": defaults, "hydra": {"job": {"name": command}}})


def is_sweep(config: DictConfig) -> bool:
    """Whether it is a sweep's config, or that of one of its jobs."""
    return config.hydra.mode == RunMode.MULTIRUN


def folder_key(config: DictConfig) -> str:
    """Hydra's name for `out`."""
    return "hydra.sweep.dir" if is_sweep(config) else "hydra.run.dir"


def unresolved(config: DictConfig, key: str) -> Any:
    """A setting with its interpolations as they were written."""
    parent, _, name = key.rpartition(".")
    node: Any = OmegaConf.to_container(OmegaConf.select(config, parent))
    return node[name]


@contextmanager
def as_job(config: DictConfig, number: int = 0) -> Iterator[DictConfig]:
    """A copy in which `${hydra:...}` resolves, as it will once a launcher has started the job."""
    job, current = copy.deepcopy(config), HydraConfig.instance()
    job.hydra.job.num, job.hydra.job.id = number, str(number)
    job.hydra.runtime.output_dir = "${out}" if is_sweep(job) else "${hydra.run.dir}"
    before = current.cfg
    current.set_config(job)
    try:
        yield job
    finally:
        current.cfg = before
        OmegaConf.copy_cache(job, config)  # so that ${now:...} stays what it was


def settings(command: str, config: DictConfig) -> Any:
    """The command's dataclass, with every interpolation resolved."""
    own: Any = OmegaConf.masked_copy(config, [str(key) for key in config if key != "hydra"])
    checked = OmegaConf.merge(OmegaConf.structured(COMMANDS[command]), own)
    OmegaConf.copy_cache(config, checked)
    if missing := OmegaConf.missing_keys(checked):
        needed = " and ".join(f"{key}=..." for key in sorted(missing))
        raise LDRError(f"Give {needed}. See `ldr {command} --help`.")
    return OmegaConf.to_object(checked)


class Job(NamedTuple):
    """One run of a command: its settings, and the config that Hydra composed for it."""

    number: int
    config: Any
    composed: DictConfig


def jobs(
    command: str, words: list[str], multirun: bool, folder: str | None, name: str | None
) -> list[Job]:
    """What a command line would run under the basic sweeper. Nothing is run or written."""
    with mistakes.explained(command):
        composer = Composer(command, folder, name)
        configs = [whole := composer.start(words, multirun)]
        if is_sweep(whole):
            grid = [x for x in composer.swept(whole) if not x.is_interval_sweep()]
            (batch,) = private.BasicSweeper.split_arguments(grid, None)
            configs = [composer.load_sweep_config(whole, overrides) for overrides in batch]
        found = []
        for number, config in enumerate(configs):
            with as_job(config, number) as job:
                found.append(Job(number, settings(command, job), config))
        return found


def shown(job: Job, part: str, resolve: bool) -> str:
    """The text of `--cfg`, whose `part` is job, hydra or all."""
    with as_job(job.composed, job.number) as config:
        plain: Any = OmegaConf.to_container(config, resolve=resolve, enum_to_str=True)
    hydra = plain.pop("hydra")
    del hydra["help"], hydra["hydra_help"]  # the text of flags that ldr answers itself
    if is_sweep(config):
        plain["out"] = job.config.out
    return _dump(({} if part == "hydra" else plain) | ({} if part == "job" else {"hydra": hydra}))


def to_yaml(config: Any) -> str:
    """The text of a command's settings."""
    return _dump(asdict(config))


def _dump(plain: dict[str, Any]) -> str:
    kept = {key: value for key, value in plain.items() if key not in _ASKED_EACH_TIME}
    return yaml.safe_dump(kept, sort_keys=False, allow_unicode=True)
