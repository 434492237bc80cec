"""What the manual says of the project agrees with the project."""

import tomllib

from tests.docs.pages import inline_code, install_commands
from tests.servers import ROOT


def test_the_tour_names_each_folder_of_the_layers_and_in_their_order():
    linter = tomllib.loads((ROOT / "pyproject.toml").read_text())["tool"]["importlinter"]
    named = inline_code(ROOT / "docs/architecture.md")
    for container in ("service", "compiler"):
        (contract,) = (x for x in linter["contracts"] if x.get("containers") == [container])
        layers = [name for layer in contract["layers"] for name in layer.split(" | ")]
        folders = [name for name in layers if (ROOT / container / name).is_dir()]
        from_its_table = named[named.index(f"{container}/") :]
        assert set(folders) <= set(from_its_table)
        assert folders == sorted(folders, key=from_its_table.index)


def test_the_readmes_install_command_is_among_those_that_are_run():
    assert "pip install ." in install_commands()
