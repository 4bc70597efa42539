defaults:
  - validate_schema
  - data: table
  - model: tables
  - posterior: variational
  - hyperposterior: sampled
  - sharing: hard
  - _self_
  - experiment: null
