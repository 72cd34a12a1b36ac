# The neck's pyramid is passed directly to the head.
{}
