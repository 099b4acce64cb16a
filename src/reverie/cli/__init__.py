"""The command line: a thin layer over the Python calls."""

import json
import sys
from collections.abc import Sequence
from contextlib import redirect_stdout

from reverie.cli.parser import build_parser
from reverie.core.options import suggestion
from reverie.errors import ReverieError


def main(argv: Sequence[str] | None = None) -> int:
    try:
        namespace, unknown = build_parser().parse_known_args(argv)
        arguments = vars(namespace)
        action, parser, as_json = arguments.pop("action"), arguments.pop("parser"), arguments.pop("json", False)
        if unknown:
            flags = (flag for known in parser._actions for flag in known.option_strings)
            hint = suggestion(unknown[0], flags, f"See {parser.prog} --help.")
            raise ReverieError(f"{parser.prog} does not take {unknown[0]}. {hint}")
        with redirect_stdout(sys.stderr):  # whatever an environment prints is not the result
            summary, text = action(**arguments)
    except ReverieError as error:
        saved = [note for note in getattr(error, "__notes__", ()) if "\n" not in note]
        print(f"error: {error}", *saved, file=sys.stderr)
        return 2
    except KeyboardInterrupt as interrupt:
        print(str(interrupt) or "Interrupted.", file=sys.stderr)
        return 130
    print(json.dumps(summary) if as_json else text)
    return 1 if summary.get("failures") else 0
