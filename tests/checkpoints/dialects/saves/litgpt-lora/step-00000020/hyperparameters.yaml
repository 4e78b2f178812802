checkpoint_dir: base
lora_alpha: 4
lora_head: true
lora_key: false
lora_mlp: true
lora_query: true
lora_r: 2
lora_value: true
