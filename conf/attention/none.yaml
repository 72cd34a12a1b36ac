# No attention: `placement` has no effect.
{}
