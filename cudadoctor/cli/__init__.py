"""The command line: `python -m cudadoctor`. It needs torch alone."""

from __future__ import annotations

import argparse

from . import selftest


def main(arguments: list[str] | None = None) -> int:
    parser = argparse.ArgumentParser("python -m cudadoctor", description="Explains PyTorch's device-side asserts.")
    commands = parser.add_subparsers(metavar="COMMAND", required=True)
    commands.add_parser(
        "selftest",
        help="check that cudadoctor works on this machine's GPU",
        description="Checks that cudadoctor works on this machine's GPU, and measures what it costs. It takes under "
        "two minutes. The GPU errors that it causes happen in processes of its own, so other work is safe.",
        epilog="The exit code is 0 if no check failed, 1 if one did, and 3 if there was no GPU to test.",
    ).set_defaults(command=selftest.main)
    return parser.parse_args(arguments).command()
