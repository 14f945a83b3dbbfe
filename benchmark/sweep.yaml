# A wandb sweep over ppo_mask.py. From the repository's root: wandb sweep benchmark/sweep.yaml
program: ppo_mask.py
project: masked-rl  # a sweep overrules the script's --wandb-project-name
method: bayes
run_cap: 40
metric:
  name: eval/return_mean
  goal: maximize
command: ["${env}", "${interpreter}", "${program}", "--track", "${args}"]
parameters:
  env_id:
    value: Taxi-v4
  total_timesteps:
    value: 200000
  learning_rate:
    distribution: log_uniform_values
    min: 0.0003
    max: 0.01
  ent_coef:
    distribution: log_uniform_values
    min: 0.001
    max: 0.2
  gamma:
    values: [0.95, 0.98, 0.99]
  num_steps:
    values: [32, 64, 128]
  update_epochs:
    values: [2, 4, 8]
