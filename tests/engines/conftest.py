collect_ignore = ["inside"]  # it imports the engines
