# run/ was saved from this folder with these flags and --exit-interval 3. metrics.jsonl holds the steps that followed.
device: cpu
num-layers: 1
hidden-size: 4
num-attention-heads: 1
num-key-value-heads: 1
ffn-hidden-size: 4
vocab-size: 300
tie-embeddings: true
init-method-std: 0.5
data-path: 0.7 web 0.3 code
split: 1
seq-length: 4
global-batch-size: 4
train-iters: 12
lr: 0.05
log-interval: 1
eval-iters: 0
