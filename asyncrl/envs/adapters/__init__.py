"""One adapter for each env API, which joins it to the shared buffers."""
