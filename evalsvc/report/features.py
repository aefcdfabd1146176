"""What the entries of a vector observation mean, for Gymnasium's own tasks."""

_KNOWN = {
    "Acrobot": ("cos joint 1", "sin joint 1", "cos joint 2", "sin joint 2", "spin 1", "spin 2"),
    "Blackjack": ("player's sum", "dealer's card", "usable ace"),
    "CartPole": ("cart position", "cart speed", "pole angle", "pole spin"),
    "LunarLander": ("x", "y", "x speed", "y speed", "angle", "spin", "left leg", "right leg"),
    "MountainCar": ("position", "speed"),
}
MAX_NAMED = 24


def feature_names(env_id: str, count: int) -> tuple[str, ...]:
    """Empty where there are too many features to label."""
    names = _KNOWN.get(env_id.partition("-")[0], ())
    if len(names) == count:
        return names
    if count == 1:
        return ("state",)
    return tuple(f"feature {index}" for index in range(count)) if count <= MAX_NAMED else ()
