"""Labels, scores and comparisons over the runs of a sweep."""
