"""Operations on boxes, in NumPy."""
