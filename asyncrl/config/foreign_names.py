"""Our names for the settings of RLlib and Stable-Baselines3."""

_OURS = {
    "runners": "env_runners rollouts",
    "runners.num_env_runners": "num_workers num_rollout_workers",
    "runners.num_envs": "num_envs_per_worker num_envs_per_env_runner n_envs",
    "runners.env_mode": "remote_worker_envs gym_env_vectorize_mode",
    "algorithm": "training",
    "algorithm.batch_steps": "train_batch_size train_batch_size_per_learner rollout_fragment_length n_steps",
    "algorithm.minibatch_size": "sgd_minibatch_size batch_size",
    "algorithm.epochs": "num_sgd_iter num_epochs n_epochs",
    "algorithm.learning_rate": "lr lr_schedule",
    "algorithm.gae_lambda": "lambda lambda_",
    "algorithm.clip": "clip_param clip_range",
    "algorithm.entropy_coef": "entropy_coeff entropy_coeff_schedule ent_coef",
    "algorithm.value_coef": "vf_loss_coeff vf_coef",
    "algorithm.max_grad_norm": "grad_clip",
    "model.hidden": "fcnet_hiddens net_arch",
    "model.activation": "fcnet_activation activation_fn",
    "model.normalize_observations": "observation_filter",
    "faults": "fault_tolerance",
    "faults.restart_envs": "restart_failed_sub_environments restart_failed_env_runners recreate_failed_workers",
    "faults.step_timeout_s": "sample_timeout_s",
    "stop.env_steps": "timesteps_total total_timesteps num_env_steps_sampled_lifetime",
    "stop.seconds": "time_total_s",
    "stop.episode_return": "episode_reward_mean episode_return_mean",
    "device": "num_gpus num_gpus_per_learner",
    "env_config": "env_kwargs",
}

FOREIGN_NAMES = {theirs: ours for ours, names in _OURS.items() for theirs in names.split()}
