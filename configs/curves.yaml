defaults:
  - curves_schema
  - _self_
