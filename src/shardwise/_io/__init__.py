"""Stored arrays and the loader. The core imports nothing from here."""
