"""A verdict as JUnit XML, one test case for each rule."""

import re
from xml.etree import ElementTree

from evalsvc.spec.results.score import CUT_SHORT
from evalsvc.spec.results.verdict import Verdict

# Undecided is an error, not a skip: dashboards show skips as green.
TAGS = {"fail": "failure", "undecided": "error"}
NOT_XML = re.compile("[\x00-\x08\x0b\x0c\x0e-\x1f\ud800-\udfff\ufffe\uffff]")


def junit_xml(verdict: Verdict) -> str:
    outcomes = [rule.outcome for rule in verdict.rules]
    totals = {
        "tests": str(len(outcomes)),
        "failures": str(outcomes.count("fail")),
        "errors": str(outcomes.count("undecided")),
        "time": f"{verdict.wall_seconds:.3f}",
    }
    suites = ElementTree.Element("testsuites", totals)
    suite = ElementTree.SubElement(
        suites,
        "testsuite",
        totals,
        name=f"evalsvc gate {verdict.env_id}",
        skipped="0",
        timestamp=verdict.created_at.strftime("%Y-%m-%dT%H:%M:%S"),
    )
    properties = ElementTree.SubElement(suite, "properties")
    for name in ("verdict_id", "run_id", "protocol_id", "command"):
        ElementTree.SubElement(properties, "property", name=name, value=getattr(verdict, name))
    for rule in verdict.rules:
        case = ElementTree.SubElement(
            suite, "testcase", classname=verdict.candidate.checkpoint.path, name=rule.rule
        )
        reason = rule.reason + f" Scores were {CUT_SHORT}." * bool(rule.test and verdict.cut_short)
        if tag := TAGS.get(rule.outcome):
            problem = ElementTree.SubElement(case, tag, type=rule.outcome, message=reason)
            problem.text = reason
        else:
            ElementTree.SubElement(case, "system-out").text = reason
    ElementTree.indent(suites)
    body = NOT_XML.sub("\ufffd", ElementTree.tostring(suites, encoding="unicode"))
    return f'<?xml version="1.0" encoding="utf-8"?>\n{body}\n'
