"""Recipes say what each raw field of a dataset means."""
