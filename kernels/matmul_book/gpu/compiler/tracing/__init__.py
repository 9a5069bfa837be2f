"""Compiles a part by running it on symbols."""
