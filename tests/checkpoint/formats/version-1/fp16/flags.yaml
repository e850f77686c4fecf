# Release 0.1.0 saved run/ with these flags and --exit-interval 1. metrics.jsonl holds the steps that followed.
device: cpu
num-layers: 1
hidden-size: 8
num-attention-heads: 2
num-key-value-heads: 1
ffn-hidden-size: 8
vocab-size: 16
init-method-std: 0.2
hidden-dropout: 0.1
mock-data: true
seq-length: 8
global-batch-size: 2
train-iters: 14
lr: 0.05
lr-decay-style: cosine
log-interval: 1
eval-iters: 0
fp16: true
initial-loss-scale: 1048576
hysteresis: 3
loss-scale-window: 2
# Only the steps that followed had this. With the usual epsilon, Adam's first update is the sign of each gradient, and
# processors round a gradient near zero to different signs.
adam-eps: 0.01
