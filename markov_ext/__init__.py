"""Extensions to the core, one responsibility per module, imported on first use."""
