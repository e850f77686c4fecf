# run/ was saved with these flags and --tp 2 --dp 2 --exit-interval 2. metrics.jsonl holds the two steps that followed.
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
train-iters: 4
lr: 0.05
lr-decay-style: cosine
log-interval: 1
eval-iters: 0
