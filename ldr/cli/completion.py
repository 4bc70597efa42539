"""Tab completion by Hydra's plugins, which know nothing of subcommands."""

import argparse
import os
from collections.abc import Callable
from contextlib import suppress

from hydra.core.plugins import Plugins
from hydra.core.utils import env_override
from hydra.plugins.completion_plugin import CompletionPlugin

from ldr.cli import mistakes, verbatim
from ldr.cli.compose import PRIMARY, Composer
from ldr.cli.settings import COMMANDS
from ldr.errors import LDRError, check_choice


def run(request: str, parser_of: Callable[[str], argparse.ArgumentParser]) -> None:
    """Answer `install=SHELL` or `uninstall=SHELL`, or the `query=SHELL` that a tab sends."""
    action, _, shell = request.partition("=")
    found = Plugins.instance().discover(CompletionPlugin)
    plugins = {each.provides(): each for each in found if issubclass(each, CompletionPlugin)}
    check_choice("--shell-completion", action, ("install", "uninstall", "query"))
    check_choice("The shell", shell, sorted(plugins))
    if action == "query":
        with suppress(LDRError):  # a line that is half typed may be wrong
            _query(plugins[shell], os.environ.get("COMP_LINE", ""), parser_of)
    else:
        getattr(plugins[shell](Composer("train")), action)()


def _query(
    plugin: type[CompletionPlugin], line: str, parser_of: Callable[[str], argparse.ArgumentParser]
) -> None:
    before, _, last = line.rpartition(" ")
    command, *words = before.split()[1:] or [""]
    if not command:
        print("\n".join(name for name in COMMANDS if name.startswith(last)))
    if command not in COMMANDS or last.startswith("-"):
        return
    parser = parser_of(command)
    parser.error = _give_up  # type: ignore[method-assign,assignment]
    given, _ = parser.parse_known_intermixed_args([x for x in words if x not in ("-h", "--help")])
    # Hydra splits the line at spaces, and no path or column changes which settings there are.
    as_typed = verbatim.keys(command)
    pairs = (word.partition("=") for word in given.settings if "=" in word)
    earlier = [f"{key}={'1' if key in as_typed else text}" for key, _, text in pairs]
    line = " ".join(["ldr", "--multirun", *earlier, last])
    with mistakes.explained(command), env_override({"COMP_LINE": line}):
        plugin(Composer(command, given.config_dir, given.config_name)).query(PRIMARY)


def _give_up(message: str) -> None:
    raise LDRError(message)
