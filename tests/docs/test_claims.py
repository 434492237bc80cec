"""What the manual says of the project agrees with the project."""

import tomllib

from tests.docs.pages import inline_code, install_commands
from tests.servers import ROOT


def test_the_architecture_names_each_import_that_crosses_the_packages():
    linter = tomllib.loads((ROOT / "pyproject.toml").read_text())["tool"]["importlinter"]
    between_packages = next(one for one in linter["contracts"] if "containers" not in one)
    for exemption in between_packages.get("ignored_imports", ()):
        importer = exemption.split()[0].rstrip(".*")
        assert importer in inline_code(ROOT / "docs/architecture.md")


def test_the_readmes_install_command_is_among_those_that_are_run():
    assert "pip install ." in install_commands()
