# After each C3 of the neck.
sites: [neck.*.*.output]
