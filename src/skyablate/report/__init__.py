"""Tables and plots from stored results: `builder` makes a `document.Report`, and `writers` serialize it."""
