"""One backend per runtime. Only `backends.torch` imports torch."""
