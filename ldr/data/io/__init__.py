"""From a file, a data frame, arrays or loaders to a `Table`."""
