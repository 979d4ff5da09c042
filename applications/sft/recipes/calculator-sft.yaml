# Teaches the default model to call a calculator. The recipe calculator-grpo goes on from it:
#   mlxcluster train --config calculator-sft --out runs/sft
algo: sft
data: calculator-episodes
steps: 32
batch_size: 8
lr: 0.002
lr_schedule: linear
warmup_steps: 2
val_examples: 8
# SmolLM2's own template has no tools. This one adds them to its ChatML, in few tokens.
chat_template: |-
  {%- if tools -%}
    {{- '<|im_start|>system\nTools:' -}}
    {%- for tool in tools | map(attribute='function') -%}
      {{- '\n' + tool.name + '(' + tool.parameters.properties | join(', ') + '): ' -}}
      {{- tool.description -}}
    {%- endfor -%}
    {{- '<|im_end|>\n' -}}
  {%- endif -%}
  {%- for message in messages -%}
    {{- '<|im_start|>' + message.role + '\n' + message.content -}}
    {%- for call in message.tool_calls | map(attribute='function') -%}
      {{- '<call>' + call.name + '(' -}}
      {%- for key, value in call.arguments.items() -%}
        {{- key + '=' + value | tojson + ('' if loop.last else ', ') -}}
      {%- endfor -%}
      {{- ')</call>' -}}
    {%- endfor -%}
    {{- '<|im_end|>\n' -}}
  {%- endfor -%}
  {%- if add_generation_prompt -%}
    {{- '<|im_start|>assistant\n' -}}
  {%- endif -%}
