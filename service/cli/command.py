"""A command whose arguments may start with a minus sign, as `-3` and `"-log(x)"` do."""

import re
from typing import Any

from typer.core import TyperCommand, TyperOption

_LONG_OPTION = re.compile(r"--[a-z][a-z-]+(=.*)?", re.DOTALL)


class Command(TyperCommand):
    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        """Put the arguments after `--`. Left alone, "-log(x)" would be read as -l -o "g(x)"."""
        takes_value = {
            spelling: not option.is_flag
            for option in self.get_params(ctx)
            if isinstance(option, TyperOption)
            for spelling in option.opts
        }
        options: list[str] = []
        arguments: list[str] = []
        words = iter(args)
        for word in words:
            if word == "--":
                arguments.extend(words)
            elif word in takes_value or _LONG_OPTION.fullmatch(word):
                options.append(word)
                if takes_value.get(word):
                    if (value := next(words, None)) is None:
                        return super().parse_args(ctx, [word])  # Which reports it.
                    options.append(value)
            else:
                arguments.append(word)
        return super().parse_args(ctx, [*options, "--", *arguments])
