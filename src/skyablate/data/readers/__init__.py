"""One reader per label format, named by a `_partial_` config in `conf/data`.

A reader is `read(split, **settings) -> Split`. `split` is "train", "val" or "test", and `settings` are the config's
other keys. Each record has `boxes` (N, 4), xyxy in pixels of the upright image, and `labels` (N,), indices into
`Split.classes`. A reader raises `SplitNotFoundError` if the dataset is valid but lacks `split`.
"""
