"""The run format: its writer and its one reader."""
