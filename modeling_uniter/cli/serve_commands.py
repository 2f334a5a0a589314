"""The command that serves a page and an HTTP interface."""

from ..serve.app import TOKEN_VARIABLE, run_server
from .parser import Parser, Run


def serve_command(parser: Parser) -> Run:
    """Serve indexes and models as a page, and as an HTTP interface."""
    parser.add_argument("sources", nargs="*", metavar="MODEL_OR_INDEX", help="default: the starter")
    parser.add_argument("--host", help="default: 127.0.0.1, which only this machine reaches; another needs --token")
    parser.add_argument("--port", type=int, metavar="N", help="default: 7860")
    summary = f"what visitors must give; {TOKEN_VARIABLE} keeps it out of the list of processes"
    parser.add_argument("--token", "--password", metavar="SECRET", help=summary)
    parser.add_list("--allow-host", "NAME", "other names that the server goes by", dest="allowed_hosts")
    parser.add_device_flag()
    return run_server
