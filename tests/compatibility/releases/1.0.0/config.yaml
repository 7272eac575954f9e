# nbaccel's settings. `nbaccel env` shows those in force.
num_processes: 8
mixed_precision: bf16
gradient_accumulation_steps: 3
strategy: deepspeed
deepspeed_config:
  zero_stage: 3
num_machines: 2
machine_rank: 1
main_process_ip: node-0
main_process_port: 29501
