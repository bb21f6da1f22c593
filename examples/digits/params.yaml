train_input:
  batch_size: 64
eval_input:
  batch_size: 256
model:
  width: 128
  dropout: 0.2
  mixed_precision: false
optimizer:
  learning_rate: 3e-3
runconfig:
  mode: train_and_eval
  model_dir: layerscope-runs/digits
  max_steps: 600
  save_checkpoints_steps: 200
  tf_random_seed: 1
