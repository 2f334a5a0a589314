# accelerate launch --config_file examples/fsdp.yaml -m uniter_command train pretrain --recipe large …
compute_environment: LOCAL_MACHINE
distributed_type: FSDP
mixed_precision: bf16
num_machines: 1
num_processes: 8
fsdp_config:
  fsdp_version: 2
  fsdp_auto_wrap_policy: TRANSFORMER_BASED_WRAP
  fsdp_transformer_layer_cls_to_wrap: UniterLayer
  fsdp_reshard_after_forward: true
  fsdp_state_dict_type: FULL_STATE_DICT  # each checkpoint-N is then a model that `--model` opens
  fsdp_cpu_ram_efficient_loading: false  # every process fits the start to the data, so each needs the weights
