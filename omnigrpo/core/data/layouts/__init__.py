"""The ways in which data sets lie on disk. Each layout turns its files into parts that yield raw rows."""
