"""Episodes, their chunks in columns, and the bytes that carry them."""
