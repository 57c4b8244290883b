"""Broken guards that mutmut cannot express, by area."""
