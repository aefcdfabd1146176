# Copy into .gitlab-ci.yml. It expects evalsvc in requirements.txt, the rules in gate.toml, and
# the evidence file of the released model at evidence/baseline.json.
gate:
  image: python:3.14
  rules:
    - if: $CI_PIPELINE_SOURCE == "merge_request_event"
      changes: ["models/**/*", gate.toml, evidence/baseline.json]
  # With the store kept, a gate that was undecided goes on from its stored episodes.
  cache:
    key: gate
    paths: [.gate]
    when: always
  script:
    - pip install -r requirements.txt
    - >-
      evalsvc gate models/candidate.pt --config gate.toml
      --baseline evidence/baseline.json --max-drop 10%
      --db .gate/evalsvc.duckdb --evidence gate-results
      --junit gate-results/junit.xml --markdown gate-results/summary.md
  artifacts:
    when: always
    paths: [gate-results]
    reports:
      junit: gate-results/junit.xml
