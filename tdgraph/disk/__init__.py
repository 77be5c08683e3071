"""From and to files. docs/disk.md describes the format.

manifest.py says what a directory holds, files.py reads and writes one array, and values.py holds Python values.
read.py and write.py put them together, and sharing.py sends mapped graphs to another process.
"""
