# Copy to .github/workflows/gate.yml. It expects evalsvc in requirements.txt, the rules in
# gate.toml, and the evidence file of the released model at evidence/baseline.json.
name: Checkpoint gate

on:
  pull_request:
    paths: ["models/**", "gate.toml", "evidence/baseline.json"]

permissions:
  contents: read

jobs:
  gate:
    runs-on: ubuntu-latest
    steps:
      - uses: actions/checkout@v5
        with:
          lfs: true
      - uses: actions/setup-python@v6
        with:
          python-version: "3.14"
          cache: pip
      - run: pip install -r requirements.txt

      # With the store kept, a gate that was undecided goes on from its stored episodes.
      - uses: actions/cache/restore@v5
        with:
          path: .gate
          key: gate-${{ github.run_id }}-${{ github.run_attempt }}
          restore-keys: gate-
      - name: Gate
        run: >-
          evalsvc gate models/candidate.pt --config gate.toml
          --baseline evidence/baseline.json --max-drop 10%
          --db .gate/evalsvc.duckdb --evidence gate-results
          --junit gate-results/junit.xml --markdown "$GITHUB_STEP_SUMMARY"
      - if: ${{ !cancelled() }}
        uses: actions/cache/save@v5
        with:
          path: .gate
          key: gate-${{ github.run_id }}-${{ github.run_attempt }}
      - if: ${{ !cancelled() }}
        uses: actions/upload-artifact@v6
        with:
          name: gate-results
          path: gate-results
