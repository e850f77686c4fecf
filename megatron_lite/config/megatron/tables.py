"""Megatron's flags that are not ours, by the reason why each is accepted without effect, or refused.

A name may have a `*`, and also stands for its forms with `no-` and `disable-`. `NAME=A|B` is accepted with these values
and refused with any other.
"""

NO_EFFECT = {
    "Kernels are chosen by the device, and --compile fuses them.": """
        use-mcore-models transformer-impl enable-experimental *-fusion cross-entropy-fusion-impl use-flash-attn*
        flash-attention-version persist-layer-norm fused-residual-rmsnorm use-fused-weighted-squared-relu jit-fuser
        use-transformer-engine-op-fuser te-rng-tracker mem-efficient-ln onnx-safe ds-fused-adam
        *cuda-graph* use-grouped-gemm-for-* moe-use-grouped-tensor moe-single-grouped-* *-glu-interleave-size use-tutel
        moe-router-padding-for-* batch-invariant-* bf16-reduced-precision-matmul export-force-local-attention""",
    "Softmax, the logits' loss, gradients and the optimizer's state are always in fp32.": """
        attention-softmax-in-fp32 apply-query-key-layer-scaling query-key-layer-scaling output-logit-dtype=fp32
        accumulate-allreduce-grads-in-fp32 use-precision-aware-optimizer main-grads-dtype=fp32 main-params-dtype=fp32
        exp-avg-dtype=fp32 exp-avg-sq-dtype=fp32 megatron-fsdp-main-params-dtype=fp32 moe-dispatch-fwd-dtype=bf16
        megatron-fsdp-main-grads-dtype=fp32|auto megatron-fsdp-grad-comm-dtype=fp32|auto moe-combine-bwd-dtype=bf16""",
    "FP8's scales come from the current values, not from a history of maxima.": """
        fp8-amax-history-len fp8-amax-compute-algo fp8-margin fp8-interval tp-only-amax-red""",
    "Weights are held and gathered in high precision, and cast to FP8 at each use.": """
        fp8-param-gather keep-fp8-transpose-cache reuse-grad-buf-for-mxfp8-param-ag""",
    "The loss is always the mean over the global batch's tokens.": "calculate-per-token-loss",
    "Any batch fits any layout.": "decrease-batch-size-if-needed",
    "The optimizer is sharded by default, and --zero-stage and --zero-shard-size say how.": """
        use-distributed-optimizer *-sharding-strategy num-distributed-optimizer-instances enable-full-sharding-in-hsdp
        megatron-fsdp-version megatron-fsdp-enable-fine-grained-param-gather megatron-fsdp-max-pool-double-buffer fsdp-*
        torch-fsdp2-no-reshard-after-forward use-layer-wise-param-layout *-num-weight-shards gtp-*
        create-moe-param-group zero-reduce-scatter zero-contigious-gradients zero-reduce-bucket-size
        zero-allgather-bucket-size""",
    "Transfers always overlap with computation, and need no tuning.": """
        overlap-grad-reduce overlap-param-gather* overlap-p2p-communication* align-grad-reduce align-param-gather ddp-*
        DDP-impl contiguous-buffers-in-local-ddp tp-comm-bulk-* tp-comm-overlap-* tp-comm-split-* use-ring-exchange-p2p
        tp-comm-bootstrap-backend async-tensor-model-parallel-allreduce scatter-gather-tensors-in-pipeline use-nccl-ub
        pipeline-model-parallel-comm-backend use-tp-pp-dp-mapping gloo-process-groups use-sharp sharp-enabled-group
        nccl-communicator-config-path high-priority-* symmetric-* create-all-gather-group lazy-mpu-init
        suggested-communication-unit-size delay-wgrad-compute overlap-dispatch-backward-with-experts-wgrad
        ep-overlap-early-attn-memory-release moe-enable-deepep moe-flex-dispatcher-* moe-deepep-* *-hybridep*
        moe-ncclep-* enable-expert-tensor-parallelism""",
    "Layers are dealt to stages by their cost. See --pipeline-layers and --pipeline-schedule.": """
        decoder-first-pipeline-num-layers decoder-last-pipeline-num-layers pipeline-model-parallel-layout
        account-for-*-in-pipeline-split standalone-embedding-stage pipeline-model-parallel-split-rank pipeline-parallel
        microbatch-group-size-per-virtual-pipeline-stage defer-embedding-wgrad-compute wgrad-deferral-limit
        enable-zbh1-*""",
    "Sequences are always shared over a ring of --cp ranks.": """
        cp-comm-type hierarchical-context-parallel-sizes hybrid-context-parallel max-seqlen-per-dp-cp-rank
        *ds-sequence-parallel*""",
    "Memory is saved by --recompute-granularity, --mlp-chunk-size and --offload.": """
        recompute-modules moe-layer-recompute distribute-*-activations partition-activations contigious-checkpointing
        checkpoint-in-cpu cpu-offloading-* fine-grained-*offload* offload-modules min-offloaded-tensor-size
        delta-offload-bytes-across-pp-ranks activation-offload-fraction moe-paged-stash* mlp-chunks-for-* pin-cpu-*
        optimizer-offload-fraction use-torch-optimizer-for-cpu-offload overlap-cpu-optimizer-d2h-h2d cpu-torch-adam
        remote-device use-pin-memory scattered-embeddings split-transformers memory-centric-tiled-linear tile-factor
        manual-gc* empty-unused-memory-level clone-scatter-output-in-embedding init-model-with-meta-device""",
    "Token files are always mapped, and one thread reads them ahead.": """
        data-impl=mmap|infer dataloader-type=single num-workers mmap-bin-files mmap-warmup num-dataset-builder-threads
        create-attention-mask-in-dataloader dataloader-fast-cache-load dataloader-defer-npy-index-mmap disable-msc
        mid-level-dataset-surplus per-dataset-sequences-path allow-ambiguous-pad-tokens""",
    "The tokenizer's own files decide its tokens, and the vocabulary is never padded.": """
        tiktoken-* tokenizer-metadata tokenizer-hf-no-* tokenizer-sentencepiece-* trust-remote-code use-gigatoken
        pad-vocab-size vocab-extra-ids=0 null-tokenizer-pad-id=-1""",
    "Checkpoints have one format, which holds the architecture and opens under any layout.": """
        ckpt-format auto-detect-ckpt-format use-dist-ckpt dist-ckpt-* ckpt-fully-parallel-* ckpt-pg-tensors-cache-*
        ckpt-assume-constant-structure ckpt-load-validate-sharding-integrity ckpt-drop-redundant-extra-state
        async-strategy async-ckpt-* use-persistent-ckpt-worker strict-fsdp-dtensor-load universal-checkpoint
        distrib-optim-fully-reshardable-mem-efficient save-tokenizer-assets verify-integrity load-main-params-from-ckpt
        use-checkpoint-args use-mp-args-from-checkpoint-args use-tokenizer-model-from-checkpoint-args""",
    "Random numbers follow from --seed and the sample, so no generator has a state.": "no-load-rng no-save-rng",
    "--save-total-limit and --save-milestone-interval say which checkpoints are kept.": "save-retain-interval",
    "A run always saves on SIGTERM, stops at a loss that is not finite, and names slow or faulty ranks.": """
        exit-signal-handler* exit-signal=15|SIGTERM check-for-* rerun-mode result-rejected-tracker-filename
        straggler-ctrlr-port straggler-minmax-count straggler-on-startup gpu-sniff-test-interval train-sync-interval
        log-straggler distributed-timeout-seconds-after-init flight-recorder-*""",
    "The launcher restarts a job, and it resumes from --save.": """
        inprocess-* enable-ft-package calc-ft-timeouts ft-num-warmup-iters adlr-autoresume*""",
    "The logs always have the same figures, throughput and memory among them.": """
        log-*-to-tensorboard log-params-norm log-throughput log-progress log-memory-interval log-device-memory-used
        log-num-zeros-in-grad log-max-attention-logit log-energy logging-level timing-log-* barrier-with-level-1-timing
        tensorboard-log-interval moe-per-layer-logging one-logger* app-tag-run-* otel-* config-logger-dir""",
    "--profile always writes a PyTorch trace, from --profile-step-start to --profile-step-end.": """
        use-pytorch-profiler pytorch-profiler-* record-memory-history memory-snapshot-path record-shapes nvtx-ranges
        profile-backward profile-steps synchronize-each-layer run-workload-inspector-server""",
    "They tune Megatron's inference server.": """
        inference-* flash-decode nccl-all-reduce-for-prefill max-tokens-to-oom use-legacy-static-engine
        enable-chunked-prefill num-speculative-tokens use-same-sampling-seed-across-dp-ranks cache-mla-latents""",
    "Weight decay is constant, and the warm-up starts from 0.": "weight-decay-incr-style=constant lr-warmup-init=0",
    "Muon always takes whole, unfused matrices, and AdamW the rest.": """
        muon-tp-mode=duplicated|distributed|layer_sharded muon-coefficient-type=simple muon-scalar-optimizer=adam""",
    "No token is ever dropped.": "disable-moe-token-dropping moe-token-drop-policy",
}

REFUSED = {
    "Only the layers' linear maps have FP8, as --fp8-format and --fp8-recipe say, and nothing has FP4.": """
        fp8* fp4* *kitchen* te-precision-config-file activation-func-fp8-input-store""",
    "The residual stream and the embeddings have the layers' precision, and the loss is in fp32.": """
        fp32-residual-connection embedding-weights-in-fp32 fp16-lm-cross-entropy""",
    "There is no switch that makes a GPU's kernels deterministic.": "deterministic-mode test-mode",
    "The result would follow the layout.": """
        data-parallel-random-init moe-pad-expert-input-to-capacity moe-*-capacity-factor moe-min-capacity""",
    "The decoder has no such layer.": """
        apply-residual-connection-post-layernorm qk-l2-norm qk-clip* dsa-* mtp-* *mhc-* mrope-section *mamba-* gdp-*
        is-hybrid-model hybrid-*-pattern heterogeneous-layers-* spec moe-latent-size moe-apply-probs-on-input
        moe-router-quantile-balancing-ema moe-router-force-biased moe-enable-routing-replay""",
    "DeepSpeed's mixture of experts drops tokens. See --num-experts, --moe-router-topk and --moe-layer-freq.": """
        topk expert-interval mlp-type moe-loss-coeff num-experts-switch disable-moe-top2-2nd-expert-sampling""",
    "All matrices start from --init-method-std, or from --load.": """
        init-method-xavier-uniform embedding-init-method-std no-initialization use-mup mup-*""",
    "The optimizers are AdamW, Muon and SGD, with a constant weight decay.": """
        lion-* start-weight-decay end-weight-decay""",
    "Muon takes whole, unfused matrices, in the iteration of torch.optim.Muon, and AdamW takes the rest.": "muon-*",
    "Use --weight-decay-mult.": "apply-wd-to-qk-layernorm no-weight-decay-cond-type",
    "It acts only with NVIDIA's ModelOpt, where it turns on YaRN. Leave it out, or see --rope-scaling.": """
        enable-gpt-oss""",
    "Use --freeze.": "freeze-all-layers",
    "It belongs to another of Megatron's models or tasks.": """
        encoder-* decoder-num-layers decoder-seq-length relative-attention-* bert-* output-bert-embeddings mask-*
        short-seq-prob sample-rate ict-* biencoder-* retriever-* retro-* indexer-* titles-data-path evidence-data-path
        block-data-path embedding-path query-in-block-prob use-one-sent-docs vision-* dino-* swin-* img-* patch-dim
        num-classes num-channels classes-fraction data-per-class-fraction no-data-sharding head-lr-mult iter-per-epoch
        perform-rl-step rl-* grpo-* langrl-env-config refit-method logits-save-* logits-load-* *-teacher kd kd-* mos
        inference ds-inference""",
    "Chats are for the finetune command.": "sft sft-tokenizer-prompt-format chat-template",
    "Samples are windows of the local token files in --data-path, as they are.": """
        fim-* *data-args-path object-storage-cache-path enable-msc aml-data-download-path
        train-*idx-path train-desc-path train-data-exact-num-epochs return-data-index repeated-dataloader random-ltd
        data-efficiency-curriculum-learning use-dataset-only tokenizer-special-tokens""",
    "Use --reset-attention-mask and --reset-position-ids.": "dataloader-inter-document-masking",
    "Evaluation reads --eval-iters global batches of each source, every --eval-interval steps.": """
        start-eval-at-iter eval-global-batch-size full-validation multiple-validation-sets validation-set-names""",
    "Use --train-iters 0.": "skip-train",
    "Use --skip-train-iteration-range.": "iterations-to-skip",
    "Use --dry-run.": "fake-process-group",
    "Use --config.": "yaml-cfg",
    "Set WANDB_ENTITY in the environment.": "wandb-entity",
    "Give --load the folder of the step to start from, and add --finetune to count from 0.": """
        ckpt-step load-tag override-ckpt-iteration reset-iteration no-load-lr-state""",
    "Only whole checkpoints are written, to --save. The convert command changes their format.": """
        save-params-interval save-activations-interval save-tokens-per-expert-interval save-*grads-interval replication*
        non-persistent-* ckpt-convert-* moe-routing-trace-* dump-param-to-param-group-map""",
    "No faults are injected.": "fault-injector-* error-injection-*",
    "Megatron itself no longer takes it.": "batch-size warmup model-parallel-size",
}
