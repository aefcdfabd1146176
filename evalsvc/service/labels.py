"""What the page calls each field of a job, and where it puts it."""

from evalsvc.spec.gate import GateOptions
from evalsvc.spec.options import EvaluateOptions

NAMES_CODE = ("model", "env_factory", "env_module", "sql")
"""Options that no request may carry."""
SERVER_DECIDES = ("db", "evidence", "device", "workers", "cluster")

FIRST, OTHER, GATE = "", "More options", "Gate: pass or fail it"
SECTIONS: dict[str, dict[str, str]] = {
    FIRST: {
        "checkpoint": "One file or several",
        "env": "Where the file does not name it",
        "episodes": "30; for a score gate, up to 500",
        "tag": "KEY=VALUE, one a line, to tell runs apart",
    },
    "Reading the file: bare weights, gamma, a spec": {
        "assume": "How to read bare weights",
        "gamma": "Training's discount; the gap needs it",
        "reward_clip": "Whether training clipped rewards",
        "life_loss_terminal": "Whether a lost life ended training's return",
        "arm": "Which policy of an NGU or Agent57 family; its own",
        "spec": "TOML: what differs from the standard reading",
        "companion": "Files that lie beside it, such as vecnormalize.pkl",
        "step": "Of training, where the file does not say",
    },
    "Playing: protocol, seed, epsilon, search": {
        "protocol": "Published rules of play",
        "protocol_file": "TOML: your own rules",
        "seed": "Of the first episode; 0",
        "epsilon": "The share of random actions",
        "max_steps": "Cuts each episode off",
        "serve": "Presses FIRE for an Atari agent",
        "risk": "Such as cvar:0.25",
        "noisy": "Plays noisy layers with their noise",
        "action_mask": "Plays only what the env allows",
        "sample": "Draws each action from the policy",
        "simulations": "Of a planner's search; 0 plays its policy",
        "env_kwarg": "KEY=VALUE, one a line; numbers and words",
    },
    OTHER: {
        "info": "Keys of info to keep, one a line",
        "precision": "Of the ONNX model; fp32",
        "score_range": "The lowest and highest score of one episode",
        "step_timeout": "Seconds for one reset or step; 60",
        "distributions": "Keeps each state's return distributions",
        "diagnostics": "Measures units and churn on fixed states",
        "robustness": "Stores a run for each kind of randomness",
        "no_cache": "Reuses no earlier episode",
    },
    GATE: {
        "min_score": "The lowest true mean score",
        "baseline_run": "A stored run's id, or latest",
        "baseline": "Or a checkpoint or evidence file",
        "max_drop": "From the baseline, such as 2.5 or 10%",
        "alpha": "A score rule's error rate; 0.05",
        "min_info": "KEY=X, one a line: the lowest mean",
        "max_info": "KEY=X, one a line: the highest mean",
        "max_gap": "Of the overestimation gap",
        "max_error": "Of the ONNX model's outputs",
        "min_agreement": "Of greedy actions, from 0 to 1",
        "reference": "A checkpoint, for error and agreement",
        "golden": "A file of states with expected or forbidden actions",
    },
}
"""The hint of each field. An option that is not here is shown too, with no hint."""

HINTS = {field: hint for section in SECTIONS.values() for field, hint in section.items()}
GATE_ONLY = {*(GateOptions.model_fields.keys() - EvaluateOptions.model_fields), "baseline_run"}
FIELDS = {*HINTS, *GateOptions.model_fields} - {*NAMES_CODE, *SERVER_DECIDES}
_LABELS = {"tag": "Tags", "companion": "Companion files", "env_kwarg": "Env kwargs"}
_UNITS = {"ms": "(ms)", "mb": "(MB)", "ram": "RAM", "vram": "VRAM"}


def label(field: str) -> str:
    words = " ".join(_UNITS.get(word, word) for word in field.split("_"))
    return _LABELS.get(field, words[:1].upper() + words[1:])


def section_of(field: str) -> str:
    listed = (title for title, hints in SECTIONS.items() if field in hints)
    return next(listed, GATE if field in GATE_ONLY else OTHER)
