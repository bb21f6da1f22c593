"""``layerscope mcp``: lets a coding agent read runs."""

from typing import Annotated

import typer

from layerscope._cli.options import StorageOptions, parse_storage_options
from layerscope._util.optional import import_optional

RunsFolder = Annotated[
    str, typer.Argument(metavar="DIR", help="A run, or a folder or URL that holds runs.")
]


def mcp(path: RunsFolder, storage: StorageOptions = None) -> None:
    """Serve read-only tools for a coding agent, by the Model Context Protocol on stdio."""
    # Version 1 of the SDK lacks this module, and so gets the same hint.
    import_optional("mcp.server.mcpserver", "mcp", "The tools for agents")
    from layerscope._mcp.server import serve
    from layerscope._mcp.tools import RunTools

    serve(RunTools(path, parse_storage_options(storage)))
