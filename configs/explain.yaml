defaults:
  - explain_schema
  - _self_
