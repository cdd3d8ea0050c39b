"""`python -m leverage [NAME]`: the demo, or one of the experiments."""

import sys
from argparse import ArgumentParser
from importlib import import_module

from leverage.errors import PrecisionError, UnstableError

COMMANDS = ("demo", "rehearsal", "mnist", "cifar10", "tofu")


def main(arguments: list[str]) -> None:
    named = arguments and not arguments[0].startswith("-")
    name, *flags = arguments if named else ["demo", *arguments]
    commands = f"commands: {', '.join(COMMANDS)}; each has its own --help"
    if name not in COMMANDS:
        sys.exit(f"Unknown command {name!r}. The {commands}.")
    module = import_module(f"leverage.experiments.{name}")
    parser = ArgumentParser(f"python -m leverage {name}", None, module.__doc__, commands)
    module.options(parser)
    given = vars(parser.parse_args(flags))
    try:
        module.run(**{key: value for key, value in given.items() if value is not None})
    except KeyboardInterrupt:
        sys.exit(f"{parser.prog}: interrupted. The same command resumes.")
    except (ImportError, OSError, TypeError, ValueError, PrecisionError, UnstableError) as error:
        sys.exit(f"{parser.prog}: {error}")


if __name__ == "__main__":
    main(sys.argv[1:])
