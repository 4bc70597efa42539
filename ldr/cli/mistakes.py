"""Hydra's and OmegaConf's errors, in words that name the setting and the remedy."""

from collections.abc import Iterator
from contextlib import contextmanager
from difflib import get_close_matches

from hydra.errors import HydraException, MissingConfigException
from omegaconf.errors import OmegaConfBaseException

from ldr.cli.settings import FITTING, GROUPS
from ldr.cli.usage import groups, keys, known_keys
from ldr.errors import LDRError

_PLUGINS = {
    "hydra/launcher": " Install a plugin for more, such as hydra-joblib-launcher.",
    "hydra/sweeper": " Install a plugin for more, such as hydra-optuna-sweeper.",
}


@contextmanager
def explained(command: str) -> Iterator[None]:
    """Hydra's messages advise adding unknown keys with a plus, and list its search path."""
    try:
        yield
    except (HydraException, OmegaConfBaseException) as error:
        raise LDRError(_explain(error, command)) from error


def unknown(key: str, command: str) -> str:
    """That there is no such setting, or none under the choices that were made."""
    group = key.partition(".")[0]
    for name, (schema, _) in GROUPS.get(group, {}).items() if command in FITTING else ():
        if key in dict(keys(schema, f"{group}.")):
            return f"{key} applies to {group}={name} only."
    candidates = [name for name in (*known_keys(command), *groups(command)) if name != key]
    close = [name for name in candidates if name.endswith(f".{key}")]
    close = close or get_close_matches(key, candidates, n=1)
    guess = f" Did you mean {close[0]}?" if close else ""
    lists = "--cfg hydra" if group == "hydra" else "--help"
    return f"There is no setting {key}.{guess} See `ldr {command} {lists}`."


def _explain(error: BaseException, command: str) -> str:
    if isinstance(error, MissingConfigException) and error.options:
        group, _, name = (error.missing_cfg_file or "").rpartition("/")
        remedy = _PLUGINS.get(group, "")
        return f"{group} must be one of {', '.join(error.options)}; got {name!r}.{remedy}"
    cause: BaseException | None = error
    while cause is not None and not isinstance(cause, OmegaConfBaseException):
        cause = cause.__cause__ or cause.__context__
    first = str(cause or error).strip().partition("\n")[0]
    if cause is None:
        return first.replace("In '_user': ", "In the file of settings: ")
    if isinstance(cause, KeyError | AttributeError):
        return unknown(str(cause.full_key), command)
    return f"{cause.full_key}: {first}".removeprefix(": ")
