"""Every verl-style key that is understood: verl's own, and those of VAGEN, GRL and AgentGym-RL.

A key stands for all that lies beneath it. `algorithm.gamma` and `algorithm.lam` are ours too, and need no row.
"""

from rollmesh.config import verl_dataset as dataset
from rollmesh.config import verl_rules as rules
from rollmesh.config import verl_tasks as tasks
from rollmesh.config.schema import Count
from rollmesh.config.verl_line import ACTOR, GYM, MODEL, REF, ROLLOUT, Rule, choice, ignored, only, to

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

_NO_CRITIC = "only PPO has a critic (algorithm.adv_estimator=gae)"
_NO_SEPARATE_CRITIC = "only PPO with critic.kind=separate has a critic model (algorithm.adv_estimator=gae)"
_NO_KL_LOSS = "use_kl_loss is off"
_NO_LORA = "the LoRA rank is 0"
_DECAY = choice("optim.decay", {"constant": "none", "cosine": "cosine"})

TABLE: dict[str, Rule] = {
    # What is played
    "data.train_files": tasks.train_files,
    "data.val_files": tasks.val_files,
    "data.val_max_samples": dataset.validation_rows,
    "data.prompt_key": dataset.column("prompt_key"),
    "data.image_key": dataset.column("image_key"),
    "data.reward_fn_key": dataset.column("data_source_key"),
    **dataset.reward_rules("custom_reward_function"),
    **dataset.reward_rules("reward.custom_reward_function"),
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
    "data.seed": to("run.seed"),
    # Sizes
    "data.train_batch_size": rules.batch_size,
    f"{ROLLOUT}.n": rules.group_size,
    f"{ACTOR}.ppo_mini_batch_size": rules.mini_batch_size,
    f"{ACTOR}.ppo_epochs": to("algorithm.epochs"),
    "data.max_prompt_length": rules.prompt_length,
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
    f"{MODEL}.lora_alpha": only(to("model.lora_alpha"), lambda line: line.config.model.lora_rank, _NO_LORA),
    f"{MODEL}.target_modules": only(rules.lora_targets, lambda line: line.config.model.lora_rank, _NO_LORA),
    f"{ACTOR}.freeze_vision_tower": to("model.freeze_vision"),
    f"{ROLLOUT}.dtype": to("model.dtype"),
    "data.apply_chat_template_kwargs": to("model.chat_template_kwargs"),
    # The objective
    "algorithm.adv_estimator": rules.estimator,
    "algorithm.norm_adv_by_std_in_grpo": to("algorithm.scale_by_std"),
    f"{ACTOR}.clip_ratio": rules.clip_ratio,
    rules.clip("low"): to("algorithm.clip_low"),
    rules.clip("high"): to("algorithm.clip_high"),
    f"{ACTOR}.entropy_coeff": to("algorithm.entropy_coef"),
    f"{ACTOR}.loss_agg_mode": choice("algorithm.loss_mean", {"token-mean": "token", "seq-mean-token-mean": "sequence"}),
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
    # The critic
    "critic.model.path": only(rules.critic_path, rules.separate_critic, _NO_SEPARATE_CRITIC),
    "critic.optim.lr": only(to("critic.lr"), rules.separate_critic, _NO_SEPARATE_CRITIC),
    "critic.cliprange_value": only(to("critic.clip"), rules.has_critic, _NO_CRITIC),
    "trainer.critic_warmup": only(to("critic.warmup_steps"), rules.has_critic, _NO_CRITIC),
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
    f"{ACTOR}.strategy": choice("learner.backend", {"fsdp": "fsdp", "fsdp2": "fsdp"}),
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
    "trainer.total_epochs": Rule(
        lambda count, line: "GRL runs for trainer.total_training_steps" if line.grl else {"run.epochs": count}, Count
    ),
    "trainer.save_freq": rules.frequency("run.save_every"),
    "trainer.max_actor_ckpt_to_keep": to("run.keep"),
    "trainer.default_local_dir": to("run.dir"),
    "trainer.experiment_name": rules.experiment,
    "trainer.logger": rules.loggers,
    "trainer.project_name": only(to("run.project"), rules.with_wandb, rules.NO_WANDB),
    "trainer.log_val_generations": only(to("run.sample_episodes"), rules.with_wandb, rules.NO_WANDB),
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
_ENTROPY_KERNELS = "entropy_from_logits_with_chunking entropy_checkpointing"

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
        "data": "return_raw_chat return_multi_modal_inputs return_raw_input_ids return_full_prompt tool_config_path",
        ROLLOUT: "multi_turn.enable multi_turn.max_assistant_turns multi_turn.max_user_turns multi_turn.format "
        "multi_turn.tool_config_path multi_turn.interaction_config_path multi_turn.max_parallel_calls "
        "multi_turn.max_tool_response_length multi_turn.tool_response_truncate_side multi_turn.num_repeat_rollouts "
        "multi_turn.use_inference_chat_template multi_turn.tokenization_sanity_check_mode",
        "trainer": "concat_multi_turn",
    },
)
_without_effect(
    "rollmesh's own loop plays the episodes",
    {ROLLOUT: "agent.agent_loop_config_path agent.default_agent_loop agent.num_workers agent.custom_async_server"},
)
_without_effect(
    "a task's environment reads its own data, in an order that run.seed shuffles",
    {
        "data": "video_key image_patch_size shuffle validation_shuffle custom_cls "
        "sampler datagen dataloader_num_workers train_max_samples use_shm"
    },
)
_without_effect(
    "a prompt has no limit of its own; model.max_context bounds an episode",
    {
        "data": "truncation filter_overlong_prompts filter_overlong_prompts_workers",
        "rollout": "truncation",
        ROLLOUT: "prompt_length",
    },
)
_without_effect(
    "evaluation plays the same held-out items each time, as many as eval.episodes",
    {"data": "val_batch_size", "rollout": "validation_seed", "trainer": "validation_steps"},
)
_without_effect(
    "replies are sampled from the whole distribution until they stop, so that the learner's log-probs match",
    {ROLLOUT: "top_p top_k do_sample ignore_eos val_kwargs.top_p val_kwargs.top_k over_sample_rate"},
)
_without_effect(
    "rewards come from the environment",
    {"": "reward_model reward_manager"},
)
_without_effect("PPO always credits a reward to its own turn", {"rollout": "use_turn_scores"})
_without_effect(
    "GRL reads this under the top-level rollout section", {ROLLOUT: "rollout_filter_ratio rollout_filter_type"}
)
_without_effect(
    "VAGEN's filters do not exist here; filter.keep trains on the groups whose rewards vary most",
    {"filter": "enable name filter_kwargs"},
)
_without_effect("the KL coefficient is always fixed", {"algorithm.kl_ctrl": "type horizon target_kl"})
_without_effect(
    "the loss is PPO's clipped one; algorithm.importance_cap bounds the weight of a stale token",
    {
        ACTOR: "policy_loss clip_ratio_c loss_scale_factor",
        "algorithm": "rollout_correction use_pf_ppo pf_ppo",
    },
)
_without_effect(
    "the reference policy lives in the Learner, and only when kl.coef is above 0",
    {ACTOR: "use_ref", REF: "fsdp_config strategy rollout_n"},
)
_without_effect("the algorithm decides whether there is a critic", {"critic": "enable"})
_without_effect(
    "the critic shares this setting with the policy",
    {
        "critic": "strategy ppo_mini_batch_size ppo_epochs shuffle data_loader_seed grad_clip loss_agg_mode rollout_n",
        "critic.optim": "betas weight_decay clip_grad lr_warmup_steps lr_warmup_steps_ratio warmup_style min_lr_ratio "
        "lr_scheduler_type",
        "critic.model": "enable_gradient_checkpointing fsdp_config lora_rank lora_alpha target_modules",
        "trainer": "max_critic_ckpt_to_keep",
    },
)
_without_effect(
    "the optimizer is AdamW, and its schedule spans the run",
    dict.fromkeys(
        (f"{ACTOR}.optim", "critic.optim"),
        "optimizer optimizer_impl override_optimizer_config num_cycles total_training_steps",
    ),
)
_without_effect(
    "the model, its tokenizer and its template are loaded from model.path as they are, without remote code",
    {
        "data": "tokenizer trust_remote_code",
        MODEL: "tokenizer_path hf_config_path override_config external_lib trust_remote_code custom_chat_template "
        "use_shm",
        "critic.model": "tokenizer_path override_config external_lib trust_remote_code use_shm",
    },
)
_without_effect(
    "model.lora_targets chooses the layers, and run.init_from the weights to start from",
    {MODEL: "exclude_modules lora_adapter_path"},
)
_without_effect(
    "it tunes verl's workers; the Learner packs, shuffles and shards in its own way",
    {
        MODEL: "use_remove_padding use_fused_kernels fused_kernel_options use_liger enable_activation_offload",
        ACTOR: f"ulysses_sequence_parallel_size use_torch_compile use_remove_padding use_fused_kernels shuffle "
        f"data_loader_seed calculate_entropy rollout_n router_replay {_ENTROPY_KERNELS}",
        f"{ACTOR}.fsdp_config": "wrap_policy fsdp_size grad_offload offload_policy reshard_after_forward seed dtype "
        "forward_prefetch model_dtype use_orig_params full_determinism ulysses_sequence_parallel_size strategy "
        f"use_torch_compile forward_only {_ENTROPY_KERNELS}",
        REF: f"ulysses_sequence_parallel_size use_torch_compile router_replay {_ENTROPY_KERNELS}",
        "critic": "ulysses_sequence_parallel_size model.use_remove_padding model.enable_activation_offload",
        "trainer": "balance_batch use_legacy_worker_impl",
    },
)
_without_effect(
    "it tunes verl's sampler; the Policy loads, sleeps and takes weights in its own way, and engine.vllm tunes it",
    {
        ROLLOUT: "free_cache_engine load_format layered_summon multi_stage_wake_up update_weights_bucket_megabytes "
        "calculate_log_probs engine_kwargs.sglang cudagraph_capture_sizes skip_tokenizer_init skip_rollout "
        "skip_dump_dir data_parallel_size expert_parallel_size pipeline_model_parallel_size quantization "
        "quantization_config_file enable_rollout_routing_replay",
    },
)
_without_effect(
    "rollmesh plans its own Ray resources (docs/clusters.md)",
    {
        "": "ray_kwargs ray_init transfer_queue",
        "actor_rollout_ref": "hybrid_engine nccl_timeout",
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
    "a run always resumes from its own folder; name a new run.dir to start again, and run.init_from for its weights",
    {"trainer": "resume_mode resume_from_path"},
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
