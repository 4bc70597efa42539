"""The tables that a run learned from: training's, and then that of each `adapt`."""

import json
import os
from contextlib import suppress
from dataclasses import asdict, dataclass, fields, replace
from pathlib import Path
from typing import Any

import yaml

from ldr.cli import folders
from ldr.cli.settings import LabelledRows, TrainingRows
from ldr.files import expand

_NAMES = [entry.name for entry in fields(LabelledRows) if entry.name != "path"]
_UNREADABLE = (OSError, LookupError, TypeError, ValueError, AttributeError, yaml.YAMLError)


@dataclass(frozen=True)
class Source:
    """Where a table may be, and the `data` keys by which it was read."""

    places: list[Path]
    """If it has moved with the run, and if it has not."""
    names: dict[str, Any]

    @classmethod
    def given(cls, data: LabelledRows) -> "Source":
        """The table that a command names."""
        return cls([expand(data.path)], _names(asdict(data)))

    def find(self) -> Path | None:
        """A workbook's sheet is named as if it were in a folder."""
        places = map(Path.resolve, self.places)
        return next((x for x in places if x.exists() or x.parent.is_file()), None)


def of_run(run: Path, later: tuple[Path, ...] = ()) -> list[Source]:
    """As many as the run's files name. It is where the `later` runs came from."""
    run = run.resolve()
    try:
        if (run / folders.SOURCES).exists():
            listed = json.loads((run / folders.SOURCES).read_bytes())
            return [Source([run / x for x in each["places"]], _names(each)) for each in listed]
        config = yaml.safe_load((run / folders.CONFIG).read_bytes())
        data = config["data"]
        if "path" not in data:
            return [Source([run / folders.BUILT_IN_DATA[data["name"]]], {})]

        def places(path: str) -> list[Path]:  # a relative one may be from another working folder
            return [run / os.path.relpath(expand(path), config["out"]), expand(path)]

        if "run" not in config:  # the model has the names that `train` was given
            return [Source(places(data["path"]), _names({"skip_rows": data.get("skip_rows")}))]
        # The first release's `adapt` listed none, but it named the run that it began from.
        parent, later = Source(places(config["run"]), {}).find(), (*later, run)
        earlier = of_run(parent, later) if parent and parent not in later else []
        return [*earlier, Source(places(data["path"]), _names(data))]
    except _UNREADABLE:
        return []


def rows_at(source: Source, path: Path, data: TrainingRows) -> TrainingRows:
    """The settings that read it where it was found. Those that `data` gives come first."""
    names = {key: name for key, name in source.names.items() if getattr(data, key) is None}
    return replace(data, **names, path=str(path))


def lost(run: Path, source: Source | None = None) -> str:
    """That this table of the run is not found, or that the run names none."""
    if source is None:
        return f"{run} does not say where its rows are. Give data.path=FILE."
    gone = f"The run learned from {source.places[-1]}, which is not found from here."
    return f"{gone} Give data.path=FILE."


def to_json(sources: list[Source], run: Path) -> str:
    """For `of_run` to read from that folder. A table that was given again is listed once."""
    listed = {}
    for source in sources:
        places = [str(source.find() or source.places[0].resolve())]
        with suppress(ValueError):  # on Windows, another drive has no relative path
            places.insert(0, os.path.relpath(places[0], run.resolve()))
        entry = {"places": places, **source.names}
        listed[json.dumps(entry)] = entry
    return json.dumps(list(listed.values()), indent=1) + "\n"


def _names(data: dict[str, Any]) -> dict[str, Any]:
    return {key: data[key] for key in _NAMES if data.get(key) is not None}
