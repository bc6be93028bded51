"""The bank entries that a step looks up."""

from ._entries import Entries
