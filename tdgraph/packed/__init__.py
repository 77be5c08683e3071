"""Any number of graphs as packed values with offsets, and functions on them. model.py has the data model."""
