"""Other programs' tensor files. A framework is imported only for a format that needs it."""
