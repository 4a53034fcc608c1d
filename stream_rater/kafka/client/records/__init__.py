"""Decompression and parsing of fetched record batches, in bounded memory and time."""
