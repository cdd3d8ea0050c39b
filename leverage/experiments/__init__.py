"""Studies built on the library. Each module has `options` for its flags, and `run`."""
