"""The server behind ``layerscope mcp``, through which a coding agent reads runs.

- `tools`: the tools. Their docstrings and signatures are what the agent sees. To add one,
  write a method of `RunTools` and list it in `offered`.
- `server`: offers them through the MCP SDK. No other file imports that.
- `bounds`: cuts an answer down to a size that suits an agent's context.
"""
