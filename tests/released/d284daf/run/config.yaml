out: run
init: null
seed: 0
likelihood: bernoulli
data:
  name: table
  batch_rows: 2048
  task_rows: 4096
  holdout_tasks: null
  path: binary.csv
  task: task
  label: label
  labels: null
  classes: null
  split: null
  features: null
  ignore: []
  categorical: []
  positive: null
  decimal: null
  scale_arrays: true
  image_size: null
model:
  name: tables
  backbone: null
  hidden: 3
  features: 2
  direct_inputs: 48
  covariance: diagonal
  hyperprior: weak
  megabytes: 250.0
posterior:
  name: variational
  solver_steps: 3
hyperposterior:
  name: sampled
  learning_rate: 0.05
  chains: 1
  draws: 2
sharing:
  name: hard
trainer:
  max_steps: 20
  accelerator: cpu
  devices: 1
  cuda_graphs: true
  precision: 32-true
  threads: 1
  checkpoint_seconds: 60.0
