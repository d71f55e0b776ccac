"""Mermaid flowcharts of runs and of workflow definitions."""
