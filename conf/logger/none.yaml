# No logger. The run still stores curves.csv and result.json.
{}
