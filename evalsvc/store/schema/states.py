"""The columns of `states`."""

from evalsvc.store.schema.columns import Column

_PREDICTED = "of the executed action's predicted return; null for a scalar head"
STATE_COLUMNS = (
    Column("episode", "INTEGER", "The episode's place in the run, from 0"),
    Column("step", "INTEGER", "The agent step within the episode, from 0"),
    Column("action", "INTEGER", "The action executed, from 0; its Q is q[action + 1]"),
    Column("reward", "DOUBLE", "Raw reward for this step"),
    Column("value", "FLOAT", "V, in reward units; the mean of allowed Q where runs.value_derived"),
    Column("advantage", "FLOAT[]", "Centred advantage by action: q less value; null with no q"),
    Column("q", "FLOAT[]", "Q by action; null for an agent that has none"),
    Column(
        "mc_return",
        "DOUBLE",
        "Realised discounted return in training's units; null where truncation hides the tail "
        "or those units are unknown",
    ),
    Column("raw_advantage", "FLOAT[]", "A dueling stream's output before centring, else null"),
    Column("action_gap", "FLOAT", "Best allowed Q less second best; with no Q, the same of policy"),
    Column("td_error", "DOUBLE", "One-step TD error in training's units"),
    Column("life_lost", "BOOLEAN", "Whether this step cost a life"),
    Column("stalled", "BOOLEAN", "Whether this state lies in a stretch where play went nowhere"),
    Column("in_gap", "BOOLEAN", "Whether this state counts towards the overestimation gap"),
    Column("return_std", "FLOAT", f"Standard deviation {_PREDICTED}"),
    Column("return_p05", "FLOAT", f"5th percentile {_PREDICTED}"),
    Column("return_p50", "FLOAT", f"Median {_PREDICTED}"),
    Column("return_p95", "FLOAT", f"95th percentile {_PREDICTED}"),
    Column("return_cvar25", "FLOAT", f"Mean of the worst quarter {_PREDICTED}"),
    Column(
        "distribution",
        "FLOAT[][]",
        "By action, the masses on runs.support or the quantiles at runs.taus; kept on request",
    ),
    Column("policy", "FLOAT[]", "The probability of each action; null for an agent with Q"),
    Column("mask", "BOOLEAN[]", "Whether each action was allowed; null unless runs.action_mask"),
    Column("intrinsic_q", "FLOAT[]", "Agent57's Q of the intrinsic reward; q is the extrinsic one"),
    Column("intrinsic_reward", "FLOAT", "NGU's or Agent57's reward for this state, before beta"),
)
FILE_COLUMNS = (Column("run_id", "VARCHAR", "The evaluation"), *STATE_COLUMNS)
