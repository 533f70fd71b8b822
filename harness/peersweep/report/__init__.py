"""Everything that is made from `report.json`. Nothing here needs a GPU, a GPU library or NumPy."""
