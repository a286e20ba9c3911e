collect_ignore = ["samples"]  # They fail by design.
