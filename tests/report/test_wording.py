from types import SimpleNamespace

import pytest

from evalsvc.report.wording import after_gate, prediction_name


@pytest.mark.parametrize(
    ("kind", "head", "name"),
    [("q", "quantile", "Q"), ("ngu", "scalar", "Q"), ("search", "policy", "V")],
)
def test_any_kind_of_agent_with_q_predicts_q(kind, head, name):
    model = SimpleNamespace(kind=kind, head=SimpleNamespace(kind=head))
    assert prediction_name(SimpleNamespace(model=model)) == name


def test_a_failed_golden_rule_is_not_taken_for_a_query():
    failed = SimpleNamespace(rule="golden", outcome="fail")
    assert "query" not in after_gate(SimpleNamespace(outcome="fail", rules=[failed]))
