"""A real MCP server, on its standard streams or on the port that it is given."""

import os
import sys

from mcp.server import MCPServer
from mcp.server.mcpserver.exceptions import ToolError

server = MCPServer("counter", log_level="ERROR")
total = 0


@server.tool()
def add(amount: int) -> str:
    """Add to the total."""
    global total
    if amount < 0:
        raise ToolError("only more")
    total += amount
    return f"total {total} in {os.getpid()}"


@server.tool()
def die() -> str:
    """End the server."""
    os._exit(1)


if __name__ == "__main__":
    if sys.argv[1:]:
        server.run("streamable-http", host="127.0.0.1", port=int(sys.argv[1]))
    else:
        server.run()
