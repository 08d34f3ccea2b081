"""Files that hold weights alone, for a runtime that knows the architecture."""
