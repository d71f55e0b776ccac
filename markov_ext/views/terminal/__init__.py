"""The live display, and text layout for terminals."""
