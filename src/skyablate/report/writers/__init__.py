"""One module per output format. Writers do not decide the content of a report."""
