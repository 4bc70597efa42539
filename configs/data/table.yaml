# A CSV or Parquet table with a row for each example of each task.
defaults:
  - /schema/data/table@_here_
  - _self_
