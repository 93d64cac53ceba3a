"""Guessing and describing what a log's columns hold."""
