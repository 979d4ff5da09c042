# The usual schedule for a small ResNet. It wants GPUs.
algo: classify
model: resnet18
data: uoft-cs/cifar10
epochs: 30
batch_size: 128
optimizer: sgd
lr: 0.1
momentum: 0.9
weight_decay: 5.0e-4
lr_schedule: cosine
warmup_steps: 200
max_grad_norm: 0
