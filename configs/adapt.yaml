defaults:
  - adapt_schema
  - _self_
