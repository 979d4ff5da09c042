# A small model from scratch, on a megabyte or so of text. Pass --data.
algo: pretrain
model: gpt2-tiny
steps: 2000
batch_size: 32
lr: 2.0e-3
lr_schedule: cosine
warmup_steps: 100
