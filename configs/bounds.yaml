defaults:
  - bounds_schema
  - _self_
