"""The names of five older tools, translated onto layerscope. Each is a subpackage."""
