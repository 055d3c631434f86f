"""Every verl-style key that is understood: verl's own, and those of VAGEN, GRL, AgentGym-RL and verl-agent.

A key stands for all that lies beneath it. `algorithm.gamma` and `algorithm.lam` are ours too, and need no row.
"""

from rollmesh.config.compat import dataset, objective, rules, tasks, unsupported, verl_agent
from rollmesh.config.compat.rule import ACTOR, GYM, MODEL, REF, ROLLOUT, Rule, choice, ignored, in_training, only, to
from rollmesh.config.schema import Count

SHORT_NAMES = {
    "model_path": f"{MODEL}.path",
    "train_batch_size": "data.train_batch_size",
    "max_prompt_length": "data.max_prompt_length",
    "max_response_length": "data.max_response_length",
    "gpu_memory_utilization": f"{ROLLOUT}.gpu_memory_utilization",
    "ppo_mini_batch_size": f"{ACTOR}.ppo_mini_batch_size",
    "micro_batch_size_per_gpu": f"{ACTOR}.micro_batch_size_per_gpu",
    "ppo_micro_batch_size_per_gpu": f"{ACTOR}.ppo_micro_batch_size_per_gpu",
    "total_training_steps": "trainer.total_training_steps",
    "n_gpus_per_node": "trainer.n_gpus_per_node",
    "test_freq": "trainer.test_freq",
    "save_freq": "trainer.save_freq",
    "project_name": "trainer.project_name",
    "experiment_name": "trainer.experiment_name",
    "resume_mode": "trainer.resume_mode",
}
"""GRL's top-level keys, which its base.yaml interpolates into these."""

_NO_SEPARATE_CRITIC = "only PPO with critic.kind=separate has a critic model (algorithm.adv_estimator=gae)"
_NO_KL_LOSS = "use_kl_loss is off"
_GRL_FILTER = "GRL reads this under the top-level rollout section"
_DECAY = choice("optim.decay", {"constant": "none", "cosine": "cosine"})

TABLE: dict[str, Rule] = {
    **unsupported.RULES,
    **verl_agent.RULES,
    # What is played
    "data.train_files": tasks.train_files,
    "data.val_files": tasks.val_files,
    "data.val_max_samples": dataset.validation_rows,
    "data.prompt_key": dataset.column("prompt_key", "prompt"),
    "data.image_key": dataset.column("image_key", "images"),
    "data.reward_fn_key": dataset.column("data_source_key", "data_source"),
    **dataset.REWARD_RULES,
    f"{ROLLOUT}.multi_turn.max_assistant_turns": dataset.turns,
    f"{ROLLOUT}.multi_turn.max_user_turns": dataset.turns,
    **tasks.GRL_TRAINING,
    **tasks.GRL_VALIDATION,
    f"{GYM}.task_name": tasks.gym_task,
    f"{GYM}.env_addr": tasks.gym_address,
    f"{GYM}.timeout": tasks.gym_timeout,
    "data.train_file": tasks.gym_items,
    f"{GYM}.max_rounds": tasks.max_rounds,
    f"{tasks.ROUNDS}.type": tasks.rounds_type,
    f"{tasks.ROUNDS}.rounds": tasks.rounds,
    f"{tasks.ROUNDS}.steps_scaling_inter": only(
        to("rollout.turn_limit_every"), lambda line: len(line.config.rollout.turn_limits) > 1, "the limit is fixed"
    ),
    "env.max_steps": tasks.max_rounds,
    "data.seed": to("run.seed"),
    "env.seed": to("run.seed"),
    # Sizes
    "data.train_batch_size": rules.batch_size,
    f"{ROLLOUT}.n": rules.group_size,
    f"{ACTOR}.ppo_mini_batch_size": rules.mini_batch_size,
    f"{ACTOR}.ppo_epochs": to("algorithm.epochs"),
    "data.max_prompt_length": rules.prompt_length,
    "data.filter_overlong_prompts": dataset.filter_prompts,
    "data.truncation": dataset.truncation,
    "data.max_response_length": rules.response_length,
    f"{ROLLOUT}.response_length": rules.sampler_response_length,
    f"{ROLLOUT}.max_tokens": to("rollout.max_tokens"),
    f"{ROLLOUT}.max_model_len": rules.model_length,
    f"{ACTOR}.ppo_max_token_len_per_gpu": only(
        to("learner.token_budget"), lambda line: line.get(f"{ACTOR}.use_dynamic_bsz"), "use_dynamic_bsz is off"
    ),
    # The model
    f"{MODEL}.path": to("model.path"),
    f"{MODEL}.lora_rank": to("model.lora_rank"),
    f"{MODEL}.lora_alpha": only(to("model.lora_alpha"), lambda line: line.config.model.lora_rank, rules.NO_LORA),
    f"{MODEL}.target_modules": only(rules.lora_targets, lambda line: line.config.model.lora_rank, rules.NO_LORA),
    f"{ACTOR}.freeze_vision_tower": to("model.freeze_vision"),
    f"{ROLLOUT}.dtype": to("model.dtype"),
    "data.apply_chat_template_kwargs": to("model.chat_template_kwargs"),
    "data.mm_processor_kwargs": to("model.processor_kwargs"),
    # The objective
    **in_training(objective.RULES),
    "algorithm.norm_adv_by_std_in_grpo": objective.scale_by_std,
    f"{ACTOR}.clip_ratio": rules.clip_ratio,
    rules.clip("low"): to("algorithm.clip_low"),
    rules.clip("high"): to("algorithm.clip_high"),
    f"{ACTOR}.entropy_coeff": to("algorithm.entropy_coef"),
    f"{ACTOR}.use_kl_loss": rules.use_kl_loss,
    f"{ACTOR}.kl_loss_coef": only(to("kl.coef"), rules.kl_in_loss, _NO_KL_LOSS),
    f"{ACTOR}.kl_loss_type": only(choice("kl.estimator", rules.ESTIMATORS), rules.kl_in_loss, _NO_KL_LOSS),
    "algorithm.use_kl_in_reward": rules.use_kl_in_reward,
    "algorithm.kl_ctrl.kl_coef": rules.kl_coef,
    "algorithm.kl_penalty": only(
        choice("kl.estimator", rules.ESTIMATORS), rules.kl_in_reward, "KL is not in the reward"
    ),
    "rollout.reward_normalization.method": rules.normalization,
    "rollout.reward_normalization.grouping": only(
        choice("reward.grouping", {"state": "group", "inductive": "task", "batch": "batch"}),
        lambda line: line.get("rollout.reward_normalization.method") != "identity" or line.own("reward.normalize"),
        "the method is identity",
    ),
    "rollout.rollout_filter_ratio": to("filter.keep"),
    "rollout.rollout_filter_type": to("filter.by"),
    f"{ROLLOUT}.rollout_filter_ratio": only(to("filter.keep"), lambda line: not line.grl, _GRL_FILTER),
    f"{ROLLOUT}.rollout_filter_type": only(to("filter.by"), lambda line: not line.grl, _GRL_FILTER),
    # The critic
    "critic.model.path": only(rules.critic_path, rules.separate_critic, _NO_SEPARATE_CRITIC),
    "critic.optim.lr": only(to("critic.lr"), rules.separate_critic, _NO_SEPARATE_CRITIC),
    "critic.cliprange_value": only(to("critic.clip"), rules.has_critic, rules.NO_CRITIC),
    "trainer.critic_warmup": only(to("critic.warmup_steps"), rules.has_critic, rules.NO_CRITIC),
    # The optimizer
    f"{ACTOR}.optim.lr": to("optim.lr"),
    f"{ACTOR}.optim.betas": to("optim.betas"),
    f"{ACTOR}.optim.weight_decay": to("optim.weight_decay"),
    f"{ACTOR}.optim.lr_warmup_steps": rules.warmup_steps,
    f"{ACTOR}.optim.lr_warmup_steps_ratio": rules.warmup_ratio,
    f"{ACTOR}.optim.warmup_style": _DECAY,
    f"{ACTOR}.optim.lr_scheduler_type": _DECAY,
    f"{ACTOR}.optim.min_lr_ratio": to("optim.min_lr_ratio"),
    f"{ACTOR}.optim.clip_grad": to("optim.grad_clip"),
    f"{ACTOR}.grad_clip": to("optim.grad_clip"),
    # Hardware
    "trainer.n_gpus_per_node": rules.gpus_per_node,
    "trainer.nnodes": rules.nodes,
    f"{ACTOR}.fsdp_config.param_offload": to("learner.offload_parameters"),
    f"{ACTOR}.fsdp_config.optimizer_offload": to("learner.offload_optimizer"),
    f"{MODEL}.enable_gradient_checkpointing": to("learner.gradient_checkpointing"),
    # Sampling
    f"{ROLLOUT}.name": rules.engine,
    f"{ROLLOUT}.temperature": to("rollout.temperature"),
    f"{ROLLOUT}.tensor_model_parallel_size": to("engine.tensor_parallel"),
    f"{ROLLOUT}.gpu_memory_utilization": to("engine.gpu_memory_utilization"),
    f"{ROLLOUT}.engine_kwargs.vllm": to("engine.vllm"),
    **{
        f"{ROLLOUT}.{name}": rules.vllm_argument(name, takes)
        for name, takes in {
            "enforce_eager": bool,
            "enable_chunked_prefill": bool,
            "enable_prefix_caching": bool,
            "disable_log_stats": bool,
            "max_num_batched_tokens": Count,
            "max_num_seqs": Count,
        }.items()
    },
    # Evaluation
    "trainer.test_freq": rules.frequency("eval.every"),
    "trainer.val_before_train": only(to("eval.at_start"), lambda line: line.config.eval.every, "evaluation is off"),
    "trainer.val_only": rules.validate_only,
    f"{ROLLOUT}.val_kwargs.n": to("eval.n"),
    f"{ROLLOUT}.val_kwargs.do_sample": rules.sample_in_validation,
    f"{ROLLOUT}.val_kwargs.temperature": rules.validation_temperature,
    # The run
    "trainer.total_training_steps": to("run.steps"),
    "trainer.total_epochs": rules.epochs,
    "trainer.save_freq": rules.frequency("run.save_every"),
    "trainer.max_actor_ckpt_to_keep": to("run.keep"),
    "trainer.default_local_dir": to("run.dir"),
    "trainer.experiment_name": rules.experiment,
    "trainer.logger": rules.loggers,
    "trainer.project_name": only(to("run.project"), rules.with_wandb, rules.NO_WANDB),
    "trainer.log_val_generations": only(rules.frequency("run.sample_episodes"), rules.with_wandb, rules.NO_WANDB),
    "trainer.val_generations_to_log_to_wandb": only(to("run.sample_episodes"), rules.with_wandb, rules.NO_WANDB),
}


def _without_effect(reason: str, keys: dict[str, str]) -> None:
    """`keys` maps a section to names in it, with spaces between."""
    for section, names in keys.items():
        TABLE.update({f"{section}.{name}".lstrip("."): ignored(reason) for name in names.split()})


_LOG_PROB_SIZES = (
    "log_prob_micro_batch_size log_prob_micro_batch_size_per_gpu log_prob_use_dynamic_bsz "
    "log_prob_max_token_len_per_gpu"
)
_MICRO_SIZES = "ppo_micro_batch_size ppo_micro_batch_size_per_gpu use_dynamic_bsz"
_PASS_KERNELS = "entropy_from_logits_with_chunking entropy_from_logits_chunk_size entropy_checkpointing pad_to_length"
_MODEL_KERNELS = (
    "use_remove_padding use_fused_kernels fused_kernel_options use_liger enable_activation_offload tiled_mlp use_shm"
)

_without_effect(
    "passes are cut by tokens (learner.token_budget), which leaves the gradient as it is",
    {
        ACTOR: f"{_MICRO_SIZES} micro_batch_size_per_gpu",
        REF: _LOG_PROB_SIZES,
        ROLLOUT: _LOG_PROB_SIZES,
        "critic": f"{_MICRO_SIZES} ppo_max_token_len_per_gpu forward_micro_batch_size "
        "forward_micro_batch_size_per_gpu forward_max_token_len_per_gpu",
    },
)
_without_effect(
    "it chooses how verl schedules requests, and is no staleness; rollout.max_staleness trains asynchronously",
    {ROLLOUT: "mode"},
)
_without_effect(
    "every episode is a chat between the model and its task, which sets the turns, images and tools",
    {
        "data": "return_raw_chat return_multi_modal_inputs return_raw_input_ids return_full_prompt",
        f"{ROLLOUT}.multi_turn": "enable format tool_response_truncate_side num_repeat_rollouts "
        "use_inference_chat_template tokenization_sanity_check_mode",
    },
)
_without_effect("rollmesh's own loop plays the episodes", {ROLLOUT: "agent.num_workers agent.custom_async_server"})
_without_effect(
    "it tunes verl's data loader; a task's environment reads its own data",
    {"data": "image_patch_size validation_shuffle dataloader_num_workers use_shm filter_overlong_prompts_workers"},
)
_without_effect("a prompt has no limit of its own; model.max_context bounds an episode", {ROLLOUT: "prompt_length"})
_without_effect(
    "evaluation plays the same held-out items each time, as many as eval.episodes",
    {"rollout": "validation_seed", "trainer": "validation_steps"},
)
_without_effect(
    "evaluation samples from the whole distribution, at eval.temperature; training is not affected",
    {ROLLOUT: "val_kwargs.top_p val_kwargs.top_k"},
)
_without_effect(
    "it places or tunes verl's reward workers; here a task calls its own reward functions",
    {
        "reward": "num_workers reward_manager.module",
        "reward_model": "num_workers launch_reward_fn_async use_reward_loop reward_loop_module_path "
        "reward_loop_class_name",
    },
)
_without_effect(
    "reward_model.enable is off",
    {
        "reward_model": "model rollout strategy enable_resource_pool n_gpus_per_node nnodes micro_batch_size "
        "micro_batch_size_per_gpu max_length use_dynamic_bsz forward_max_token_len_per_gpu profiler megatron "
        "ulysses_sequence_parallel_size nccl_timeout load_weight"
    },
)
_without_effect("PPO always credits a reward to its own turn", {"rollout": "use_turn_scores"})
_without_effect("filter.enable is off", {"filter": "name filter_kwargs"})
_without_effect("the KL coefficient is always fixed", {"algorithm.kl_ctrl": "horizon target_kl"})
_without_effect(
    "it belongs to a loss, an estimator or a switch that is not in use",
    {
        ACTOR: "tau_pos tau_neg calculate_sum_pi_squared",
        f"{ACTOR}.policy_loss": "clip_cov_ratio clip_cov_lb clip_cov_ub kl_cov_ratio ppo_kl_coef dro_beta tau_pos "
        "tau_neg",
        REF: "router_replay",
        ROLLOUT: "enable_rollout_routing_replay quantization_config_file skip_dump_dir",
        "algorithm": "pf_ppo gdpo_reward_keys gdpo_reward_weights gigpo.similarity_thresh",
        "trainer": "resume_from_path",
    },
)
_without_effect(
    "the reference policy lives in the Learner, and only when kl.coef is above 0",
    {REF: "fsdp_config strategy rollout_n"},
)
_without_effect(
    "the critic is placed, sharded and saved as the policy is",
    {
        "critic": "strategy shuffle data_loader_seed rollout_n fsdp",
        "critic.model": "enable_gradient_checkpointing fsdp_config",
        "trainer": "max_critic_ckpt_to_keep",
    },
)
_without_effect(
    "the optimizer is PyTorch's AdamW, and its schedule spans the run",
    dict.fromkeys((f"{ACTOR}.optim", "critic.optim"), "optimizer_impl total_training_steps zero_indexed_step"),
)
_without_effect(
    "a model is loaded without remote code, and one that needs it is refused",
    dict.fromkeys(("data", MODEL, "critic.model"), "trust_remote_code"),
)
_without_effect(
    "master weights are always float32, and model.dtype sets the precision of a pass",
    {f"{ACTOR}.fsdp_config": "dtype model_dtype mixed_precision"},
)
_without_effect(
    "it tunes verl's workers; the Learner packs, shuffles and shards in its own way",
    {
        MODEL: _MODEL_KERNELS,
        ACTOR: "ulysses_sequence_parallel_size use_torch_compile use_remove_padding use_fused_kernels shuffle "
        f"data_loader_seed calculate_entropy rollout_n use_prefix_grouper {_PASS_KERNELS}",
        f"{ACTOR}.fsdp_config": "wrap_policy fsdp_size grad_offload offload_policy reshard_after_forward seed "
        "forward_prefetch use_orig_params full_determinism ulysses_sequence_parallel_size strategy turbo_config "
        f"use_torch_compile forward_only pad_to_length_bucket {_PASS_KERNELS}",
        REF: f"ulysses_sequence_parallel_size use_torch_compile {_PASS_KERNELS}",
        "critic": "ulysses_sequence_parallel_size",
        "critic.model": _MODEL_KERNELS,
        "trainer": "balance_batch use_legacy_worker_impl use_v1",
        "trainer.v1": "sync colocate_async separate_async sampler.max_off_policy_threshold sampler.sampler_kwargs "
        "sampler.max_off_policy_strategy sampler.sync_refill_failed_groups",
        "algorithm.filter_groups": "max_inflight_gen_batches",
    },
)
_without_effect(
    "it tunes verl's sampler; the Policy loads, sleeps and takes weights in its own way, and engine.vllm tunes it",
    {
        ROLLOUT: "free_cache_engine load_format layered_summon multi_stage_wake_up update_weights_bucket_megabytes "
        "calculate_log_probs engine_kwargs.sglang engine_kwargs.trtllm cudagraph_capture_sizes skip_tokenizer_init "
        "data_parallel_size expert_parallel_size pipeline_model_parallel_size moe_tensor_parallel_size "
        "checkpoint_engine disaggregation scheduling_policy logprobs_mode mtp moe_load_balance_metrics_interval "
        "limit_images",
    },
)
_without_effect(
    "run.seed seeds the sampler, and engine.deterministic makes a run repeat", {ROLLOUT: "seed full_determinism"}
)
_without_effect(
    "rollmesh plans its own Ray resources (docs/guides/clusters.md)",
    {
        "": "ray_kwargs ray_init transfer_queue",
        "actor_rollout_ref": "hybrid_engine nccl_timeout",
        ROLLOUT: "nnodes n_gpus_per_node",
        "rollout": "nnodes n_gpus_per_node",
        "env": "resources_per_worker",
        "trainer": "device taskrunner_num_cpus ray_wait_register_center_timeout",
    },
)
_without_effect("set it as an environment variable, before Ray starts", {"system": "CUDA_VISIBLE_DEVICES"})
_without_effect(
    "episodes run side by side, up to their task's max_concurrent",
    {"rollout": "num_prompt_threads num_env_threads num_init_threads", ROLLOUT: "send_interval"},
)
_without_effect("a faulty episode is played again, faults.retries times", {GYM: "max_retries"})
_without_effect("the console shows its own progress", {"rollout": "show_tqdm"})
_without_effect(
    "episodes are kept in the run's folder, under episodes/",
    {
        ROLLOUT: "rollout_log_dir trace",
        "trainer": "rollout_data_dir validation_data_dir log_image skip_pad_tokens replace_image_tokens_for_logging",
    },
)
_without_effect(
    "whole checkpoints go to run.dir, which keeps the last run.keep",
    {
        ACTOR: "checkpoint",
        "critic": "checkpoint",
        "trainer": "default_hdfs_dir storage_mode remove_previous_ckpt_in_save del_local_ckpt_after_load "
        "esi_redundant_time",
    },
)
_without_effect("training uploads nothing; `rollmesh export --push` does", {"": "huggingface_hub"})
_without_effect(
    "verl's profilers do not exist here",
    {
        "": "global_profiler",
        ACTOR: "profiler",
        REF: "profiler",
        ROLLOUT: "profiler prometheus",
        "critic": "profiler",
        "trainer": "profile_steps",
    },
)
_without_effect("Hydra does not run here", {"": "hydra"})
