"""Scores as people read them: tables, charts and an HTML page."""
