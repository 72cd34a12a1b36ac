# No preprocessing.
{}
