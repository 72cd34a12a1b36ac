# Whole images.
{}
