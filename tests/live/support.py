def scores_by_sb3(model, env, episodes):
    normaliser, scores = model.get_vec_normalize_env(), []
    for seed in range(episodes):
        seen, memory, score, over = env.reset(seed=seed)[0], None, 0, False
        while not over:
            seen = normaliser.normalize_obs(seen) if normaliser else seen
            action, memory = model.predict(seen, memory, deterministic=True)
            seen, reward, *ends, _ = env.step(int(action))
            score, over = score + reward, any(ends)
        scores.append(score)
    return scores
