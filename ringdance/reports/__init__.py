"""Showing how runs did: their curves, their mistakes, and a page of both."""
